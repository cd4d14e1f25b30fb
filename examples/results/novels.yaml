# WMGPT2 from scratch, at the paper's five values of λ.
task: lm
datasets:
  novels: {data: data/text/novels/train, validation: data/text/novels/validation}
penalties: [0, 0.001, 0.01, 0.1, 1]
seeds: [0, 1, 2]
test: t
settings: {preset: tiny, min_rows: 1, unwrap: true, epochs: 0.25, set: {eval_strategy: "no"}}
reading_times:
  provo: {data: data/reading/provo.tsv, keep_zero_times: true, samples: 20, frequency_column: unigram_surprisal}
  natural_stories: {data: data/reading/natural_stories.tsv, samples: 20, time_column: time_realigned, frequency_column: unigram_surprisal}
