# The paper's open question: do the findings hold on a pretrained encoder?
task: classifier
datasets:
  whole: {data: data/classification/sst2, encoder: whole, learning_rate: 1.0e-4}
  embeddings: {data: data/classification/sst2, encoder: embeddings, learning_rate: 4.0e-4}
conditions: [sa, sa-clt, tca, tca-rms, tca-rms-clt]
seeds: [0, 1, 2]
test: t
settings: {from: sentence-transformers/all-MiniLM-L6-v2, epochs: 2, batch_size: 128}
