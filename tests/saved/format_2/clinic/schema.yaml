version: 1
patient_key: patient_id
patient_key_within: []
columns:
  patient_id:
    kind: identifier
    why: named like a patient key
    start: 300000
    unused: [300000, 999999999999999]
  admitted: {kind: date, why: spelled as dates, format: '%Y-%m-%d', unit: day}
  discharged: {kind: date, why: spelled as dates, format: '%Y-%m-%d', unit: day}
  age: {kind: continuous, why: whole numbers with many values}
  sex: {kind: category, why: words that repeat}
  stage: {kind: count, why: 'unsure: a few small whole numbers, which may be codes'}
  egfr: {kind: continuous, why: numbers with fractions}
  diagnoses: {kind: code_list, why: several codes to a cell, separator: ;}
  outcome: {kind: category, why: words that repeat}
  surgeon: {kind: pseudonym, why: holds given names or surnames}
  icustay_id:
    kind: identifier
    why: named like the key of an event or a person
    start: 300000
    unused: [300000, 999999999999999]
rules:
- rule: codes
  why: found in the data
  columns: [diagnoses]
  repeats: false
  holes: false
- rule: order
  why: found in the data
  columns: [admitted, discharged]
visits:
  order: admitted
  after: [discharged]
  event: []
  fixed: [sex]
  rising: [age, stage]
  last:
    outcome: [died]
