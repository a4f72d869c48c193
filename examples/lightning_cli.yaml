seed_everything: 0
trainer:
  max_steps: 300
  default_root_dir: runs/cli
  callbacks:
    - class_path: lightning_hstats.HStats
      init_args:
        monitors:
          - class_path: lightning_hstats.JumpNorms
          - class_path: lightning_hstats.PositionLoss
            init_args:
              every_n_steps: 100
          - class_path: lightning_hstats.SpikeAlerts
            init_args:
              stop_on: non_finite
              # notify: ["env:ALERT_URL"]  # so that the URL stays out of the saved config
