# yaml-language-server: $schema=schema.json
# Tables whose rows differ on validation, and one with a shift in the label. It needs the extra
# `backbones`, and downloads its data (150 MB) and two pretrained models (190 MB) once. The costly
# tables run fewer methods.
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
  # On Office-31's development pairs, a lower weight did worse.
  - {method: information-maximisation, weight: {low: 0.1, high: 1}}
  - neighbour-consistency
  - method: information-maximisation+consistency
    information-maximisation: {weight: {low: 0.15, high: 0.6}}
    consistency: {weight: {low: 0.1, high: 0.5}}
tasks:
  - {task: fairness, dataset: adult, sensitive: sex, methods: &six [coral, mmd, energy, sinkhorn, adversarial, vaub]}
  - task: fairness
    dataset: compas
    sensitive: race
    pool_except: {race: [African-American]}
    criterion: equalized_odds
    max_gap: 0.2
    methods: *six
  - {task: fairness, dataset: acs-income, sensitive: sex, methods: *six}

  - task: calibration
    dataset: agnews-gpt2
    methods:
      [mean-gap, coral, cmd, mmd, energy, hsic, sinkhorn, sliced-wasserstein, unbalanced-sinkhorn, jdot,
       adversarial, wasserstein-critic, cdan]

  - task: adaptation
    dataset: office31
    table_suffix: dinov2
    pairs: all
    evaluate_on: all
    centre_domains: true
    model: {backbone: facebook/dinov2-small}
    methods: [mmd, jdot, information-maximisation, neighbour-consistency]
  - task: adaptation
    dataset: office31
    table_suffix: resnet
    pairs: all
    evaluate_on: all
    centre_domains: true
    model: {backbone: microsoft/resnet-50, latent: 128}
    methods: [jdot, information-maximisation]
  # The label shifts: 48% are above the line in Maryland, and 27% in Mississippi.
  - task: adaptation
    dataset: acs-income
    source: md
    train: {steps: 1000}
    methods: [mmd, unbalanced-sinkhorn, adversarial, information-maximisation]
  # On the development pairs, wider convolutions and a slower ramp did best.
  - task: adaptation
    dataset: mnist-usps
    model: {channels: [32, 64]}
    train: {augment: affine, ramp: 0.6}
    methods: [information-maximisation+consistency]
  - task: adaptation
    dataset: mnist-usps
    target: mnist
    train: {augment: affine, ramp: 0.6, steps: 1000}
    methods: [mmd, information-maximisation+consistency]
