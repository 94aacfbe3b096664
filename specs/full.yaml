# yaml-language-server: $schema=schema.json
# The grid of Ko, Gong, Lim and Inouye on real data. MNIST and USPS are downloaded once (20 MB).
name: full
seeds: 10
trials: 24
methods: [mmd, sinkhorn, adversarial, vaub]
tasks:
  - {task: fairness, dataset: adult, sensitive: sex, site: [latent, logit], min_dp_ratio: 0.9}
  - {task: calibration, dataset: adult}
  - {task: adaptation, dataset: mnist-usps}
