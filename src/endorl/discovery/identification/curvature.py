"""Terms that make a linear model's weights the slopes at the mean operating point."""

from functools import cache

import numpy as np

from endorl.discovery.design_matrix import Input
from endorl.discovery.graph.causal_graph import CausalGraph
from endorl.discovery.identification.arx import ArxDesign

MAX_CURVED_PARENTS = 6
# A few outliers would otherwise decide a cube's weights.
MAX_DEVIATIONS = 4


def add_curvature(
    graph: CausalGraph, design: ArxDesign, parents: dict[int, list[Input]]
) -> dict[int, list[Input]]:
    """Return `parents`, with the significant squares, cubes and products in each equation.

    They are series of `design`, and neither they nor their slopes differ from zero at the mean.
    """

    @cache
    def get_product(*factors: int) -> int:
        values = np.clip([design.series[x] for x in factors], -MAX_DEVIATIONS, MAX_DEVIATIONS)
        return design.add_series(values.prod(axis=0))

    curved = dict(parents)
    for state in (x for x in parents if graph.endogenous[x]):
        sources = [state, *(x.variable for x in parents[state])]
        quantities = [x for x in sources[1:] if not graph.matrix.category_counts[x]]
        quantities.sort(key=lambda x: (not graph.endogenous[x], -graph.effect[x, state]))
        quantities = [*quantities[:MAX_CURVED_PARENTS], state]
        moved = [x for x in quantities if graph.endogenous[x]]
        products = [(x,) * power for x in moved for power in (2, 3)]
        products += [(x, x) for x in quantities if x not in moved]
        products += [(moved[0], x) for x in quantities if x != moved[0]]
        candidates = [get_product(*sorted(factors)) for factors in products]
        fit, _, _ = design.select_sources(
            design.fit_target(state, sources), candidates, graph.library.nonlinear_z, len(sources)
        )
        curved[state] = parents[state] + [Input(x, 0) for x in fit.sources[len(sources) :]]
    return curved
