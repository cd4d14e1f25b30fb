# The attention-budgets paper at full size: 10 conditions × 5 data sets × 10 seeds, with the earlier paper's recipe.
task: classifier
datasets:
  snli: {data: stanfordnlp/snli}
  sst2: {data: stanfordnlp/sst2}  # its test split has no labels, so it is scored on validation
  imdb: {data: stanfordnlp/imdb}
  ag_news: {data: fancyzhx/ag_news}
  dbpedia14: {data: fancyzhx/dbpedia_14}
conditions: [sa, sa-clt, tca, tca-clt, tca-rms, tca-rms-clt, tca-rms-fixed, sa-clte, tca-clte, tca-rms-clte]
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
settings:
  max_train_rows: 20000
  max_length: 256
  batch_size: 32
  learning_rate: 3.0e-4
  epochs: 10
  token_dropout: 0
  weight_average: 0
  config: {hidden_size: 256, num_attention_heads: 4, num_hidden_layers: 2, intermediate_size: 1024,
           hidden_dropout_prob: 0.1, attention_probs_dropout_prob: 0.1}
  set: {lr_scheduler_type: cosine, metric_for_best_model: loss}
