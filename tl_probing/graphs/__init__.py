"""Does a model infer a graph from a random walk in its context, or copy recent transitions?"""

lazy from .accuracy.baselines import bigram_cache as bigram_cache
lazy from .accuracy.baselines import chance as chance
lazy from .accuracy.baselines import ideal_observer as ideal_observer
lazy from .accuracy.curves import neighbour_curves as neighbour_curves
lazy from .accuracy.result import NeighbourCurves as NeighbourCurves
lazy from .accuracy.walk_measurement import Reading as Reading
lazy from .accuracy.walk_measurement import read_walks as read_walks
lazy from .belief.comparison import BeliefComparison as BeliefComparison
lazy from .belief.fitting import compare_beliefs as compare_beliefs
lazy from .belief.fitting import fit_belief as fit_belief
lazy from .belief.result import BeliefFit as BeliefFit
lazy from .causal.erasure import probe_and_erase as probe_and_erase
lazy from .causal.erasure_result import FamilyErasure as FamilyErasure
lazy from .causal.family_activations import family_activations as family_activations
lazy from .causal.head_scores import head_scores as head_scores
lazy from .causal.induction import ablate_induction_heads as ablate_induction_heads
lazy from .causal.induction_result import InductionAblation as InductionAblation
lazy from .causal.patching import patch_graphs as patch_graphs
lazy from .causal.patching_result import GraphPatching as GraphPatching
lazy from .causal.steering import steer_graphs as steer_graphs
lazy from .causal.steering_result import GraphSteering as GraphSteering
lazy from .geometry.bases import NodePCA as NodePCA
lazy from .geometry.bases import pca as pca
lazy from .geometry.measures import dirichlet_energy as dirichlet_energy
lazy from .geometry.measures import geometry_table as geometry_table
lazy from .geometry.measures import neighbour_average as neighbour_average
lazy from .geometry.measures import principal_angles as principal_angles
lazy from .geometry.measures import spectral_overlap as spectral_overlap
lazy from .geometry.node_geometry import node_geometry as node_geometry
lazy from .geometry.pca_plot import draw_pca as draw_pca
lazy from .geometry.result import NodeGeometry as NodeGeometry
lazy from .settings import PRESETS as PRESETS
lazy from .settings import StudySettings as StudySettings
lazy from .study import Study as Study
lazy from .task.graph_task import GraphTask as GraphTask
lazy from .task.pairs import PromptPairs as PromptPairs
lazy from .task.pairs import prompt_pairs as prompt_pairs
lazy from .task.structure import complexity as complexity
lazy from .task.structure import grid as grid
lazy from .task.structure import ring as ring
lazy from .task.walks import Walks as Walks
lazy from .task.walks import interleaved_walks as interleaved_walks
lazy from .task.walks import random_walks as random_walks
lazy from .task.walks import segmented_walks as segmented_walks

__all__ = [name for name in dir() if not name.startswith("_")]
