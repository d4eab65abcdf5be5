# python train.py fit --config config.yaml
# python train.py test --config config.yaml --ckpt_path logs/ddp/best.ckpt
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  strategy: ddp
  max_epochs: 10
  log_every_n_steps: 10
  default_root_dir: logs
  callbacks:
    - class_path: lightning_ood.OODMonitorCallback
      init_args:
        false_alarm_rate: 0.02
    - class_path: ModelCheckpoint
      init_args: {dirpath: logs/ddp, filename: best, monitor: loss, enable_version_counter: false}
optimizer:
  class_path: Adam
  init_args: {lr: 0.003}
