# WMGPT2 from scratch, at the paper's five values of λ.
task: lm
datasets:
  novels: {data: data/text/novels/train, validation: data/text/novels/validation}
penalties: [0, 0.001, 0.01, 0.1, 1]
settings: {preset: small, unwrap: true, epochs: 4, batch_size: 32}
reading_times:
  provo: {data: data/reading/provo.tsv, frequency_column: unigram_surprisal}
  natural_stories: {data: data/reading/natural_stories.tsv, time_column: time_realigned, frequency_column: unigram_surprisal}
