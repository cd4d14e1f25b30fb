# Every condition: the seven primary, the entropy-only ablation and the controls.
task: classifier
datasets:
  sst2: {data: data/classification/sst2}
conditions: [sa, sa-clt, tca, tca-clt, tca-rms, tca-rms-clt, tca-rms-fixed, sa-clte, tca-clte, tca-rms-clte,
             sa-rms, tca-layernorm, tca-rms-qk, tca-rms-v, tca-rms-clt-detached]
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
settings:
  min_rows: 1
  epochs: 2
  batch_size: 128
  learning_rate: 8.0e-4
  max_length: 256
  weight_average: 0
  config: {hidden_dropout_prob: 0.1, attention_probs_dropout_prob: 0.1}
