# tta build, predict or test: the discriminator top-k ensemble (equation 1) of Scalbert et al. 2022.
ensemble:
  views: domains
  score: discriminator
  filter: top_k
  weights: uniform
  top_k: 5
  voting: soft
  stop_margin: null
