# The paper's open question again, with the encoder intact: do TCA, RMS or the gate add anything over plain layers on top?
task: classifier
datasets:
  sst2: {data: data/classification/sst2}
conditions: [sa, tca, tca-rms, tca-rms-clt]
contrasts: [[tca, sa], [tca-rms, tca], [tca-rms-clt, tca-rms], [tca-rms-clt, sa]]
seeds: [0, 1, 2]
test: t
settings: {from: sentence-transformers/all-MiniLM-L6-v2}
