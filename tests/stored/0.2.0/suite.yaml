version: 1
tasks:
  quiz: {task: quiz.yaml, shots: 0, metric: acc}
