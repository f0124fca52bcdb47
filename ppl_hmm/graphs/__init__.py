"""Factor graphs: sum-product and max-product on trees, clustered graphs and loops."""

from ppl_hmm.graphs.factor_graph import FactorGraph
from ppl_hmm.graphs.marginals import MaxProduct, Messages, SumProduct

__all__ = ["FactorGraph", "MaxProduct", "Messages", "SumProduct"]
