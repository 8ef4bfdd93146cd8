"""Compare the signals that discovery returns with their ground truth."""

from collections import Counter

# Each column's heading, and the counts that are its numerator and denominator.
VERDICT_RATES = {
    "needed dropped": ("needed_dropped", "needed"),
    "`controllable` false": ("controllable_false", "controllable_known"),
    "`controllable` answered": ("controllable_answered", "controllable_known"),
    "irrelevant dropped": ("irrelevant_dropped", "irrelevant"),
}
INTERVAL_RATES = {
    "zero effects covered": ("zero_covered", "zero_intervals"),
    "non-zero effects covered": ("nonzero_covered", "nonzero_intervals"),
}


class Score:
    """The counts and mistakes of one discovery. `truths` and `signals` are keyed by name.

    A redundant group counts as one needed signal, which is dropped if all of its members are.
    A `controllable` of None in `truths` is not scored.
    """

    def __init__(self, truths, signals):
        self.truths = truths
        self.signals = {name: signals[name] for name in truths if name in signals}
        self.counts, self.mistakes = Counter(), []
        self._add_verdicts()
        self._add_controllable()

    def _is_dropped(self, name):
        # A column that was not read as a signal is lost to the agent too.
        return name not in self.signals or self.signals[name].verdict == "drop"

    def _add_mistake(self, mistake, name):
        truth, signal = self.truths[name], self.signals.get(name)
        label = name if truth.label == name else f"{name} ({truth.label})"
        outcome = f"{signal.verdict}: {signal.reason}" if signal else "not read as a signal"
        self.mistakes.append(f"{mistake}: {label}, {truth.role}, {outcome}")

    def _add_verdicts(self):
        groups = {}
        for name, truth in self.truths.items():
            if truth.role == "irrelevant":
                self.counts.update(irrelevant=1, irrelevant_dropped=int(self._is_dropped(name)))
                if not self._is_dropped(name):
                    self._add_mistake("irrelevant retained", name)
            elif truth.role == "needed" or truth.group:
                groups.setdefault(truth.group or name, []).append(name)
        for names in groups.values():
            is_dropped = all(map(self._is_dropped, names))
            self.counts.update(needed=1, needed_dropped=int(is_dropped))
            for name in names if is_dropped else ():
                self._add_mistake("needed dropped", name)

    def _add_controllable(self):
        for name, truth in self.truths.items():
            if truth.controllable is None:
                continue
            answer = self.signals[name].controllable if name in self.signals else None
            self.counts.update(controllable_known=1, controllable_answered=int(answer is not None))
            if answer is not None and answer != truth.controllable:
                self.counts["controllable_false"] += 1
                self._add_mistake(f"wrong controllable={answer}", name)

    def add_intervals(self, problem, aliases):
        """Score each interval whose effect is known. `aliases` maps endorl's names to ours."""
        # Several questions can cite one edge, which is scored once.
        scored_edges = set()
        for name, signal in self.signals.items():
            for question, evidence in signal.evidence.items():
                edge = tuple(aliases.get(x, x) for x in (evidence.source, evidence.target))
                if question == "affects_decision" and problem.has_zero_effect(*edge):
                    prefix, expected = "zero", 0.0
                else:
                    prefix, expected = "nonzero", problem.compute_effect(*edge)
                if expected is None or edge in scored_edges:
                    continue
                scored_edges.add(edge)
                self.counts[f"{prefix}_intervals"] += 1
                if evidence.low <= expected <= evidence.high:
                    self.counts[f"{prefix}_covered"] += 1
                else:
                    interval = f"[{evidence.low:.3g}, {evidence.high:.3g}]"
                    self._add_mistake(f"{' -> '.join(edge)} {interval} misses {expected:.3g}", name)

    def to_json(self):
        return {"counts": self.counts, "mistakes": self.mistakes}


def sum_counts(results):
    """Return the counts of all `results`, added up."""
    return sum((Counter(result["counts"]) for result in results), Counter())


def list_mistakes(case_name, seeds, results):
    """Return one line for each mistake, with its case and seed."""
    return [
        f"{case_name}, seed {seed}: {mistake}"
        for seed, result in zip(seeds, results, strict=True)
        for mistake in result["mistakes"]
    ]


def format_rates(counts, rates):
    """Return a table cell for each rate, which is empty if its denominator is zero."""
    fractions = [
        (counts[numerator], counts[denominator]) for numerator, denominator in rates.values()
    ]
    return [f"{count}/{total} ({count / total:.1%})" if total else "" for count, total in fractions]
