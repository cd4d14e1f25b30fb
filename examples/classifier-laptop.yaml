# Does RMS normalisation help token-context attention? Six seeds are the fewest that can reach p < 0.05.
task: classifier
datasets:
  ag_news: {data: fancyzhx/ag_news}
conditions: [tca, tca-rms]
seeds: [0, 1, 2, 3, 4, 5]
settings: {max_train_rows: 5000, epochs: 2}
