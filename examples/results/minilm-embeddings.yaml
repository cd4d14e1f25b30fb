# tca-rms-clt from MiniLM (embeddings), at a learning rate on each side of the default.
task: classifier
datasets:
  sst2-2.0e-4: {data: data/classification/sst2, learning_rate: 2.0e-4}
  ag_news-2.0e-4: {data: data/classification/ag_news, learning_rate: 2.0e-4}
  dbpedia14-2.0e-4: {data: data/classification/dbpedia14, learning_rate: 2.0e-4}
  imdb-2.0e-4: {data: data/classification/imdb, learning_rate: 2.0e-4}
  snli-2.0e-4: {data: data/classification/snli, learning_rate: 2.0e-4}
  sst2-6.0e-4: {data: data/classification/sst2, learning_rate: 6.0e-4}
  ag_news-6.0e-4: {data: data/classification/ag_news, learning_rate: 6.0e-4}
  dbpedia14-6.0e-4: {data: data/classification/dbpedia14, learning_rate: 6.0e-4}
  imdb-6.0e-4: {data: data/classification/imdb, learning_rate: 6.0e-4}
  snli-6.0e-4: {data: data/classification/snli, learning_rate: 6.0e-4}
conditions: [tca-rms-clt]
settings: {from: sentence-transformers/all-MiniLM-L6-v2, encoder: embeddings}
