# tta build, predict or test: the naive ensemble of Scalbert et al. 2022.
ensemble:
  views: domains
  score: none
  filter: none
  weights: uniform
  voting: soft
  stop_margin: null
