# yaml-language-server: $schema=schema.json
# Every method, on four or five datasets for each task. The data is downloaded once (25 MB).
name: extended
seeds: 5
trials: 8
methods:
  - mean-gap
  - coral
  - cmd
  - mmd
  - energy
  - hsic
  - sinkhorn
  - sliced-wasserstein
  - unbalanced-sinkhorn
  - jdot
  - adversarial
  - wasserstein-critic
  - cdan
  - vaub
tasks:
  - {task: fairness, dataset: adult, sensitive: sex}
  - {task: fairness, dataset: german, sensitive: age_group, min_dp_ratio: 0.9}
  - task: fairness
    dataset: compas
    sensitive: race
    pool_except: {race: [African-American]}
    criterion: equalized_odds
    max_gap: 0.2
  - {task: fairness, dataset: communities-levels, sensitive: race, max_gap: 0.2}

  - {task: calibration, dataset: adult, condition: forecast}
  - {task: calibration, dataset: bank, condition: group, group: age_group}
  - {task: calibration, dataset: compas}
  - {task: calibration, dataset: communities, condition: forecast}
  - {task: calibration, dataset: office-caltech, condition: top_label}

  # On the development pairs, wider convolutions and a slower ramp did best.
  - {task: adaptation, dataset: mnist-usps, model: {channels: [32, 64]}, train: {ramp: 0.6}}
  - {task: adaptation, dataset: usps-mnist, train: {steps: 1000}}
  - {task: adaptation, dataset: [office-caltech, amazon]}
  # From the other hospitals, where most patients are ill, matching only does harm.
  - {task: adaptation, dataset: heart, source: cleveland}
