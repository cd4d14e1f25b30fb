# sa-clt from MiniLM (whole), at a learning rate on each side of the default.
task: classifier
datasets:
  sst2-6.0e-5: {data: data/classification/sst2, learning_rate: 6.0e-5}
  ag_news-6.0e-5: {data: data/classification/ag_news, learning_rate: 6.0e-5}
  dbpedia14-6.0e-5: {data: data/classification/dbpedia14, learning_rate: 6.0e-5}
  imdb-6.0e-5: {data: data/classification/imdb, learning_rate: 6.0e-5}
  snli-6.0e-5: {data: data/classification/snli, learning_rate: 6.0e-5}
  sst2-1.5e-4: {data: data/classification/sst2, learning_rate: 1.5e-4}
  ag_news-1.5e-4: {data: data/classification/ag_news, learning_rate: 1.5e-4}
  dbpedia14-1.5e-4: {data: data/classification/dbpedia14, learning_rate: 1.5e-4}
  imdb-1.5e-4: {data: data/classification/imdb, learning_rate: 1.5e-4}
  snli-1.5e-4: {data: data/classification/snli, learning_rate: 1.5e-4}
conditions: [sa-clt]
settings: {from: sentence-transformers/all-MiniLM-L6-v2, encoder: whole}
