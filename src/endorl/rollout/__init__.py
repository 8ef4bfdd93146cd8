"""Rollout collection and policy evaluation."""
