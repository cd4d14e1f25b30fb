# Recipes for fine-tuning GPT-2 into a WMGPT2, compared on Provo alone.
task: lm
datasets:
  slow: {data: &novel data/text/novels/train/Burnett_Garden_1911.txt.gz, learning_rate: 5.0e-5, decay_learning_rate: 0.241}
  fast: {data: *novel, learning_rate: 3.0e-4, decay_learning_rate: 0.241}
  slow-gentle: {data: *novel, learning_rate: 5.0e-5, decay_learning_rate: 0.12}
penalties: [0.01]
control: false
settings:
  from: openai-community/gpt2
  unwrap: true
  context: 128
  max_steps: 40
  set: {eval_strategy: "no", save_strategy: "no"}
reading_times:
  provo: {data: data/reading/provo.tsv, keep_zero_times: true, samples: 8, frequency_column: unigram_surprisal}
