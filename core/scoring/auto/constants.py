"""Every constant of `auto`, each with what it is for.

Their values were chosen on planted noise (`weakshot bench planted`) and on held-out clean images.
Those of the names and of membership were chosen on the tasks of `weakshot bench quality`.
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
_MIXTURE_PRIORS = {
    "peak": (1.05, 0.2),  # Of the right images' fit. Their mean is 1, and their tail lies below.
    "class_peaks": (0.0, 0.1),  # Kept small, or a class of wrong images would set its own standard.
    "log_spread": (-1.8, 0.35),  # Of the peak's upper side.
    "log_tail": (0.4, 0.3),  # The lower side's width, as a multiple of the upper side's.
    "wrong_mean": (0.0, 1.5),  # Through a softplus: how far below its bound that mean lies.
    "log_wrong_spread": (-1.4, 0.3),
    "rate": (-3.0, 2.0),  # The logit of the share of wrong images: about 5%.
    "class_rates": (0.0, 1.0),  # Each class's offset. Some names attract far more than others.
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
    """The rows that the noise model is fitted on, which bounds that fit's time."""
    part_rows: int = 400_000
    """The web rows that are scored at once, in about 1 GiB. The model is fitted on as many."""
    min_part_rows_per_class: int = 200
    """What each part has of a class, if the class has them. A mean gains little from more."""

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

    # Anchors
    anchor_share: float = 0.4
    """The share of the rows nearest to a class that are taken to be surely of it."""
    min_anchors: int = 15
    """Fewer do not give a rate."""
    heavy_flips: float = 0.14
    """A flip counts if its share of the anchors exceeds this by two standard errors. The noise
    model finds lighter ones by itself."""
    anchor_sharpness: float = 40.0
    """Logits per unit of cosine. It is high, since blended means lie close together."""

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
    min_split_share: tuple[float, float] = (0.12, 0.22)
    """Every class's chance of another meaning counts in full only if their mean passes this ramp.

    Below it the chances are no more than five shots give by luck, and would only blur the scores.
    """
    min_split: tuple[float, float] = (0.6, 0.9)
    """One class's chance still counts if it passes this ramp by itself."""
    named_split: tuple[float, float] = (0.85, 0.97)
    """The same where names are used. They find most of what shots would, so a weaker sign is more
    often a variety that the shots happen to lack."""

    lone_shot_surprise: tuple[float, float] = (0.5, 0.6)
    """A class with one shot is split as the share of unpredictable labels passes this ramp.

    No second shot can check the first, but a search that poor is not to be trusted either.
    """
    lone_shot_noise: tuple[float, float] = (0.15, 0.25)
    """The visible noise must pass this one too, as weak features also make labels unpredictable."""
    lone_shot_level: float = -1.0
    """The level of their gate, which keeps about a third of the pool."""

    # Names
    best_matches: float = 0.1
    """The share of a class that a name is tested on. Even a poor search gets that many right."""
    clear_name: tuple[float, float] = (2.0, -1.0)
    """In logits: how far a name's match to its class must lead its match to the median class and to
    the best other class. The second is negative, since two classes may look alike."""
    min_clear_names: float = 1 / 3
    """The share of names that must be clear for any to be used. Chance gives about one in 20."""
    usable_name: tuple[float, float] = (1.0, -3.0)
    """As `clear_name`, for each name once they have passed as a whole."""
    unwanted_weight: float = 2.0
    """An image that the user's exclusion describes better than the name falls by this multiple."""
    rival_fit: float = 0.5
    """The fit to another name, as a share of right images' fit, that counts half: the midpoint."""
    rival_slope: float = 12.0
    """Per unit of that share, so that a usual right image of that class passes."""
    unnamed: float = 0.35
    """The fit to the name below which an image is nearer to unrelated ones than to right ones."""

    # Membership
    min_membership_rows: int = 30
    """Fewer web images do not show the shape of a distribution."""
    core_steps: int = 3
    """The turns that find a class's core. More would shrink it onto one of the class's looks."""
    core_fit: float = 0.6
    """The fit above which a row mostly counts towards the core: a little past halfway."""
    core_slope: float = 8.0
    """Per unit of fit, so that usual right images count in full and unrelated ones not at all."""
    weighing_steps: int = 3
    """The turns between the views' shares and the rows that they find right."""
    name_share: float = 1 / 3
    """The weight that names which have passed their test get before the views are weighed."""
    view_shrinkage: float = 0.3
    """Moves the views' covariance towards its diagonal, so that similar views share the weight."""
    max_related_fit: float = 0.5
    """The highest mean fit of wrong images. Any higher, they would be untypical right ones."""
    max_unrelated_fit: float = 0.1
    """The same for images that have nothing to do with the class."""
    right_tail: float = 1.3
    """The right images' lower width, as a multiple of the upper, where it is not fitted."""
    tail_bend: float = 1.5
    """In such widths: where their tail turns from Gaussian to exponential."""
    outer_slope: float = 3.0
    """Logits per unit of fit beyond the two peaks, which only keeps the ranking."""
    shot_log_odds: float = 4.0
    """That a shot is right, so that one bad shot cannot stretch the tail."""
    mixture_steps: int = 25
    """L-BFGS steps for each mixture."""
    separation: tuple[float, float] = (6.0, 8.0)
    """The gate acts only as `Mixture.separation` passes this ramp.

    Below it the features are too weak to put all right images clear of unrelated ones.
    """
    named_separation: tuple[float, float] = (5.0, 7.0)
    """The same where names are used, which a class's second look does not mislead."""
    known_names: tuple[float, float] = (5.0, 7.0)
    """The gate also acts as the names' usual lead over unrelated images passes this, in logits.

    Subjects that the text model knows get 8 to 12, and handwritten numerals get 4.
    """
    max_few_classes: int = 5
    """Among this few labels, even an outlier's is often predicted, so that proves little."""
    sure_separation: tuple[float, float] = (8.0, 11.0)
    """With so few classes, a peak near 0 counts whatever its labels as this ramp is passed."""
    related: float = 4.0
    """A search returns at most this many related wrong images for each plain outlier."""
    clean_outliers: float = 0.01
    """The share of plain outliers that even clean sets seem to have, which implies no others."""

    # Captions
    min_captions: int = 50
    """Fewer teach nothing of any word."""
    max_captions: int = 100_000
    """The captions that each fold's model learns from, which bounds the driver's time."""
    word_variance: float = 0.5
    """Of the Gaussian prior on a word's log-odds, so that a word must recur before it counts."""

    # Diagnoses
    expected_shot_errors: float = 0.03
    """The prior mean of the share of shots that are under a wrong label."""
    shot_error_rates: tuple[float, ...] = (0.002, 0.01, 0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.4)
    """The grid on which that share is fitted."""
    shot_sharpnesses: tuple[float, ...] = (4, 6, 8, 11, 15, 20, 27, 36, 50)
    """The grid of sharpnesses, from features that tell little to those that never err."""
    min_diagnosed_rows: int = 10
    """A smaller class has too poor a mean to be called junk or a twin, or to show a burst."""
    junk_typicality: float = 0.55
    """A class is junk if its best matches reach less than this share of the usual class's."""
    junk_cohesion: float = 0.5
    """Likewise for its cohesion. Noisy classes of tiny photos kept 0.58 beside tight species."""
    misnamed_cohesion: float = 0.75
    """The same if its name fails too. Real classes of one data set kept 0.78 or more."""
    cohesion_rows: int = 200
    """The images of each class that its cohesion is measured on."""
    twin_confusion: float = 0.42
    """Two folders of one class confuse half of their images. Look-alikes stay below this."""
    weak_features: float = 0.1
    """Features are weak if they confuse over this share of the images that seem right. Better ones
    have little to gain from a second scoring, which doubles the cost of fine-tuning."""
    burst_distance: float = 0.4
    """Rows are of one burst within this share of the usual distance to a nearest neighbour."""
    burst_clearing: float = 1.0
    """In the same units: the space around a burst in which it has few other images."""
    burst_stragglers: float = 3.0
    """The most such images, on average over its rows. They may be its own wilder crops."""
    large_burst: float = 0.1
    """The share of a class above which a tight cluster may be its right images."""
    rare_bursts: float = 0.2
    """Such clusters are bursts only if at most this share of the classes has one."""
    min_burst: int = 4
    """Two or three close images cannot move a class's mean, and are common in clean sets."""

    # Decisions
    max_flagged_score: float = 2 / 3
    """However noisy the set, an image that is twice as likely right as wrong is not flagged."""
    decisive_score: float = 0.9
    """A picture under several labels is `ambiguous` until one of them reaches this."""
    min_class_size: int = 5
    """The images that a class keeps whatever the evidence, or the classifier would lose it."""

    # The classifier
    scale_per_root: float = 2.7
    """The cosine classifier's scale is this times the root of the usable web images a class. A high
    scale attends to the hardest images, which pays only if there are many of them."""
    scales: tuple[float, float] = (12.0, 25.0)
    """The range of that scale. Beyond it, held-out web images showed no gain."""
    lean_times_root: float = 3.5
    """Over that root: how far its unit weights lean towards the names. Many images outvote them."""
    max_lean: float = 0.5
    """Any further cost accuracy on species that the text model only half knows."""

    priors: Mapping[str, tuple[float, float]] = field(default_factory=_PRIORS.copy)
    """The mean and the deviation of the Gaussian prior on each parameter of the noise model."""
    mixture_priors: Mapping[str, tuple[float, float]] = field(default_factory=_MIXTURE_PRIORS.copy)
    """The same for the mixture of `Membership`."""


CONSTANTS = Constants()
