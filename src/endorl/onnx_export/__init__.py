"""Agents and encoders as ONNX files."""
