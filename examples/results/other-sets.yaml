# Three seeds are too few for the sign-flip test, so this takes the paired t test.
task: classifier
datasets:
  snli: {data: data/classification/snli}
  dbpedia14: {data: data/classification/dbpedia14}
  imdb: {data: data/classification/imdb}
conditions: [sa, tca, tca-rms, tca-rms-clt]
seeds: [0, 1, 2]
test: t
settings:
  min_rows: 1
  epochs: 2
  batch_size: 128
  learning_rate: 8.0e-4
  max_length: 256
  weight_average: 0
  config: {hidden_dropout_prob: 0.1, attention_probs_dropout_prob: 0.1}
