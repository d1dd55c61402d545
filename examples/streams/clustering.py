"""Cluster the colours of a photograph in one pass. Needs scikit-learn, which includes the image.

The image is china.jpg, by Flickr user danielbuechele (CC BY 2.0).
"""

import numpy as np
from sklearn.datasets import load_sample_image

from monro.report.streams import plot_clusters
from monro.stream import OnlineGaussianMixture

pixels = load_sample_image("china.jpg").reshape(-1, 3) / 255

# The pixels are not in random order: sky first, trees last. `fit` has all the rows, so their order does not bias it.
mixture = OnlineGaussianMixture(5, random_state=0).fit(pixels)
print(f"fit:      {mixture.score(pixels):.4f} per pixel after {mixture.n_iter_} passes, {mixture.arrival_.verdict}")

online = OnlineGaussianMixture(5, random_state=0)
for chunk in np.array_split(np.random.default_rng(0).permutation(pixels), 100):
    online.partial_fit(chunk)
print(f"one pass: {online.score(pixels):.4f} per pixel, {online.arrival_.verdict}")

plot_clusters(mixture, pixels, columns=(0, 2), names=["red", "green", "blue"]).savefig("streams-clusters.png", dpi=110)
