# The working-memory paper at full size: 124M parameters and a billion tokens for each λ. It needs GPUs.
task: lm
datasets:
  wikitext103: {data: Salesforce/wikitext, data_config: wikitext-103-raw-v1}
penalties: [0, 0.001, 0.01, 0.1, 1]
settings: {preset: paper}  # `verbatim: true` keeps WikiText's stored spelling, to compare with published perplexities
# To score each run on reading times, name your tables:
# reading_times:
#   natural_stories: {data: natural_stories.tsv, time_column: time}
