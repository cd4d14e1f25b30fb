# WMGPT2 from GPT-2 with a fast θ, beside a noise-free control.
task: lm
datasets:
  default: {data: data/text/novels/train/Burnett_Garden_1911.txt.gz, decay_learning_rate: 0.241}
penalties: [0.0001, 0.001]
settings:
  from: openai-community/gpt2
  unwrap: true
  context: 128
  max_steps: 40
  set: {eval_strategy: "no", save_strategy: "no"}
