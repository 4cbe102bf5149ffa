version: 1
patient_key: patient_id
patient_key_within: []
columns:
  patient_id:
    kind: identifier
    why: column name indicates a patient key
    start: 200000
    prefix: null
    unused: [200000, 999999999999999]
  admitted: {kind: date, why: values match a date format, unknown_is_missing: null, age: null, format: '%Y-%m-%d', unit: day, precision: null, zone: null, missing: null, sentinels_are_missing: null, last_year: null}
  discharged: {kind: date, why: values match a date format, unknown_is_missing: null, age: null, format: '%Y-%m-%d', unit: day, precision: null, zone: null, missing: null, sentinels_are_missing: null, last_year: null}
  age: {kind: continuous, why: integers with many distinct values, unknown_is_missing: null, age: null, decimals: null, scientific: null, prefix: null, suffix: null, missing: null, maximum: null}
  sex: {kind: category, why: repeated text labels, unknown_is_missing: null, age: null}
  stage: {kind: count, why: 'unsure: a few small integers, which may be category codes', unknown_is_missing: null, age: null, decimals: null, scientific: null, prefix: null, suffix: null, missing: null, maximum: null}
  egfr: {kind: continuous, why: non-integer numbers, unknown_is_missing: null, age: null, decimals: null, scientific: null, prefix: null, suffix: null, missing: null, maximum: null}
  diagnoses: {kind: code_list, why: delimited list of codes in each cell, unknown_is_missing: null, age: null, separator: ;}
  outcome: {kind: category, why: repeated text labels, unknown_is_missing: null, age: null}
rules:
- rule: codes
  why: found in the data
  columns: [diagnoses]
  repeats: false
  holes: false
- rule: order
  why: found in the data
  columns: [admitted, discharged]
find_rules: null
visits:
  order: admitted
  after: [discharged]
  event: []
  fixed: [sex]
  rising: [age, stage]
  last:
    outcome: [died]
