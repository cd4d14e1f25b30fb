# The seven primary conditions.
task: classifier
datasets:
  ag_news: {data: data/classification/ag_news}
conditions: [sa, sa-clt, tca, tca-clt, tca-rms, tca-rms-clt, tca-rms-fixed]
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
settings:
  min_rows: 1
  epochs: 2
  batch_size: 128
  learning_rate: 8.0e-4
  max_length: 256
  weight_average: 0
  config: {hidden_dropout_prob: 0.1, attention_probs_dropout_prob: 0.1}
