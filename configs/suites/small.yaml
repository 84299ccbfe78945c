# For models of 100M to 1B parameters, whose accuracy on most benchmarks is still near chance. The bits per byte of
# the right answer fall long before that moves, so lower is better here.
version: 1
tasks:
  arc_easy: { shots: 0, metric: answer_bits_per_byte }
  arc_challenge: { shots: 0, metric: answer_bits_per_byte }
  sciq: { shots: 0, metric: answer_bits_per_byte }
  piqa: { shots: 0, metric: answer_bits_per_byte }
  hellaswag: { shots: 0, metric: answer_bits_per_byte }
  lambada_openai: { shots: 0, metric: answer_bits_per_byte }
