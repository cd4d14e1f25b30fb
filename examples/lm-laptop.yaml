# Three values of λ beside a noise-free control, on 2M words.
task: lm
datasets:
  wikitext2: {data: Salesforce/wikitext, data_config: wikitext-2-raw-v1}
penalties: [0, 0.01, 1]
settings: {preset: tiny}
