"""Every constant of `auto`, each with what it is for.

Their values were chosen on planted noise (`weakshot bench planted`) and on held-out clean images.
Raise `VERSION` in jobs/methods/auto.py after changing one.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

_PRIORS = {
    "log_sharpness": (2.7, 3.0),  # About `first_sharpness`, and left to the data.
    "flips": (-2.0, 3.0),  # The logit of the flip rate that classes share: about 7%.
    "class_flips": (0.0, 0.7),  # Each class's offset from that.
    "pair": (0.0, 0.7),  # The log of each destination's pull.
    "look_alike": (0.0, 5.0),  # How that pull grows with the cosine between the two classes.
    "bias": (0.0, 0.5),  # Each class's logit, beyond its share of the rows.
    "background": (-1.0, 3.0),  # The logit of the clusters together.
    "cluster": (0.0, 2.0),  # Each cluster's offset from that.
    "far": (0.0, 4.0),  # An offset to `far`.
    "outlier_label": (0.0, 0.5),  # How much each label draws outliers, beyond its size.
    "catch_all": (0.0, 5.0),  # How much more the catch-all class draws.
}


@dataclass(frozen=True)
class Constants:
    # Rounds
    rounds: int = 4
    """The rounds of EM. More would shrink each class onto its most typical images."""
    first_sharpness: float = 15.0
    """Logits per unit of cosine until the first fit: a cosine classifier's usual scale."""
    first_doubt: float = 0.1
    """The share of each row that starts in the background, so that the clusters have means."""
    min_background: float = 0.03
    """Added to each row's background share, so that no cluster is ever left without rows."""
    min_labelled: float = 0.02
    """Added to each row's share in its labelled class, so that no class is left without rows."""
    max_sample_rows: int = 20_000
    """The rows that PCA, k-means and the probe see. The driver holds their features."""
    max_sample_values: int = 1 << 26
    """It keeps that sample within 256 MiB, however wide the features are."""
    max_fitted_rows: int = 200_000
    """The rows that the noise model is fitted on, which bounds the driver's time."""

    # Geometry
    width: int = 384
    """Wider features are reduced by PCA, since whitening costs the square of this a row."""
    shrinkage: float = 0.5
    """Added to each variance, as a share of their mean, or whitening would magnify noise."""
    candidates: int = 10
    """The classes that a row keeps, so that memory does not grow with rows × classes."""
    candidate_clusters: int = 6
    """Likewise for the background's clusters."""
    rows_per_cluster: int = 40
    """Enough for a mean, and few enough that one kind of outlier can have a cluster to itself."""
    min_clusters: int = 4
    """Even a tiny set has outliers of several kinds."""
    max_clusters: int = 512
    """Every row is compared with every cluster in every round."""
    cluster_sharpness: int = 3
    """A multiple of the classes' sharpness. Softly assigned clusters would merge."""
    overlap: float = 0.65
    """A cluster past this cosine to a class would explain that class's flips as outliers."""
    overlap_logits: float = 25.0
    """The logits that such a cluster's prior loses for each unit of cosine past `overlap`."""

    # The noise model
    destinations: int = 24
    """The labels that a class flips to at fitted rates. All C² rates would be too many to fit."""
    max_flipped: float = 0.6
    """The cap on a class's flip rate.

    Without one, two classes that swapped all their labels would fit as well as the truth.
    """
    outlier_cost: float = 0.1
    """A penalty for each outlier, in nats with two classes and less with more.

    Among few labels, outliers would also explain an honest overlap between classes.
    """
    guesses: float = 4.0
    """The share of labels guessed from the picture, as a multiple of the mutual flips.

    Such labels agree with the features, so no fit can find them.
    """
    max_guessed: float = 0.25
    """That share is an extrapolation, so it is capped."""
    far: float = 8.0
    """In logits below a usual best match: where a row starts to resemble nothing."""
    noise_steps: int = 15
    """L-BFGS steps a round. Each round goes on from the last one's fit, so few are needed."""

    # Base classes
    base_weight: float = 0.5
    """Base rows count at most this much of the web rows, whose spread the metric must fit."""

    # The probe
    probe_variance: float = 6.0
    """The variance of the Gaussian prior on each weight, which keeps the probe near the means."""
    probe_steps: int = 8
    """L-BFGS steps. Few will do: the probe starts from the means, and each fold needs a fit."""
    probe_rows_per_class: int = 20
    """With fewer rows a class the probe is skipped, as its prior would leave the means alone."""

    # Closeness to the shots
    neighbours: int = 10
    """Features are smoothed over this many, so that a shot speaks for its part of the pool."""
    rows_per_neighbour: int = 8
    """A small pool uses one neighbour for this many rows, since more would blur its clusters."""
    hops: int = 2
    """Each further hop blurs the pool's clusters into one another."""
    spread: float = 0.6
    """The neighbours' share in each hop. The rest keeps a row apart from its neighbours."""

    # Look-alikes
    look_alikes: float = 0.2
    """Their expected share, as a multiple of the visible noise. A clean scrape hides few."""
    gate_slope: float = 3.0
    """Per standard deviation of typicality. It is soft, since right rows can be untypical too."""
    gate_shifts: tuple[float, ...] = (9, 3, 2.5, 2, 1.6, 1.3, 1, 0.7, 0.4)
    """Where a gate may close, in deviations below the mean: from hiding nothing to a third."""
    min_kept: float = 0.1
    """The least that a gate keeps, since being untypical alone never proves a row wrong."""
    pool_doubt: float = 0.05
    """Added to each row's weight in its pool, whose right rows may seem the wrong ones."""

    # Other meanings
    other_meanings: float = 0.5
    """The expected share of classes that have one, as a multiple of the visible noise."""
    gate_offsets: tuple[float, ...] = (-1.0, 0.0, 1.0)
    """In logits. The other meaning fills more of some pools than of others."""
    shot_trust: float = 0.6
    """Discounts the shots' evidence: they are compared with one another, so are not independent."""
    from_means: float = 0.7
    """The weight of the two meanings' means, which were themselves fitted from the gate."""

    # Decisions
    max_flagged_score: float = 2 / 3
    """However noisy the set, an image that is twice as likely right as wrong is not flagged."""
    decisive_score: float = 0.9
    """A picture under several labels is `ambiguous` until one of them reaches this."""
    min_class_size: int = 5
    """The images that a class keeps whatever the evidence, or the classifier would lose it."""

    priors: Mapping[str, tuple[float, float]] = field(default_factory=_PRIORS.copy)
    """The mean and the deviation of the Gaussian prior on each parameter of the noise model."""


CONSTANTS = Constants()
