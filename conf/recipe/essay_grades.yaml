# @package _global_
# Whole grades for essays, in the columns of the Learning Agency Lab's Automated Essay Scoring 2.0.
task: grades
data:
  id: essay_id
  text: [full_text]
  targets: [score]
  replace: [['\s*\n\s*\n\s*', ' | ']]
train:
  max_length: 1024
