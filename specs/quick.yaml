# yaml-language-server: $schema=schema.json
# Every task and method on the data that comes with the install. The budget is too small to rank
# methods by: it shows that everything runs, and what a leaderboard looks like.
name: quick
seeds: 3
trials: 4
methods: [mmd, sinkhorn, adversarial, vaub]
tasks:
  - {task: fairness, dataset: adult, sensitive: sex, site: [latent, logit], min_dp_ratio: 0.8}
  - {task: calibration, dataset: adult}
  - {task: adaptation, dataset: mnist-digits, train: {steps: 600}}
train: {steps: 400}
