task: scoring
plan: |
  Does a memory limit, added to GPT-2 without training, fit reading times better than GPT-2 itself? Each memory has
  three strengths around its default, and the noisy one two. The test is ΔLL(chosen among all) − ΔLL(GPT-2), two-sided,
  with Holm's correction over the five selections of a corpus. A memory counts as better only if that is positive
  and significant on both corpora.

  Does a limit bring garden-path effects nearer to readers'? One word after the critical one, readers slow down by 202 ms
  for MV/RR, 64 for NP/S and 150 for NP/Z (Huang et al. 2024). Each model's effects become ms through its own fit to
  Natural Stories, which is self-paced too. A limit counts as nearer if it closes a tenth of GPT-2's gap in all three.

  Agreement errors and centre-embedding are described, and not tested.
models:
  GPT-2: openai-community/gpt2
  fading 100: openai-community/gpt2,memory=fading,half_life=100
  fading 30: openai-community/gpt2,memory=fading,half_life=30
  fading 8: openai-community/gpt2,memory=fading,half_life=8
  ALiBi 0.25: openai-community/gpt2,memory=alibi,slope=0.25
  ALiBi 1: openai-community/gpt2,memory=alibi,slope=1
  ALiBi 4: openai-community/gpt2,memory=alibi,slope=4
  fleeting 1: openai-community/gpt2,memory=fleeting,alpha=1
  fleeting 2: openai-community/gpt2,memory=fleeting,alpha=2
  fleeting 4: openai-community/gpt2,memory=fleeting,alpha=4
  noisy 1: openai-community/gpt2,memory=noisy,decay=1
  noisy 5: openai-community/gpt2,memory=noisy,decay=5
reference: GPT-2
reading_times:
  provo: {data: data/reading/provo.tsv, keep_zero_times: true, frequency_column: unigram_surprisal, samples: 4}
  natural_stories:
    {data: data/reading/natural_stories.tsv, time_column: time_realigned, frequency_column: unigram_surprisal, samples: 4}
effects:
  garden_paths:
    data: data/experiments/sap/items_ClassicGP.csv
    contrast: [ambiguous, unambiguous]
    critical_column: [disambPositionAmb, disambPositionUnamb]
    group_column: condition
    calibrate: natural_stories
    samples: 4
  agreement:
    data: data/experiments/sap/items_Agreement.pivot.csv
    contrast: [UNAGREE, AGREE]
    critical_column: disambPosition
    calibrate: natural_stories
    samples: 4
suites:
  centre_embedding: {data: data/experiments/syntaxgym/center_embed.json.gz, samples: 4}
