# tta build, predict or test: the discriminator-weighted ensemble (equation 2) of Scalbert et al. 2022.
ensemble:
  views: domains
  score: discriminator
  filter: none
  weights: softmax
  temperature: 1
  voting: soft
  stop_margin: null
