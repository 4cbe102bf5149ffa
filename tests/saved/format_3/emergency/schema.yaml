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
  arrived: {kind: date, why: values match a date format, unknown_is_missing: null, age: null, format: '%Y-%m-%d', unit: day, precision: null, zone: null, missing: null, sentinels_are_missing: null, last_year: null}
  left: {kind: date, why: values match a date format, unknown_is_missing: null, age: null, format: '%Y-%m-%d', unit: day, precision: null, zone: null, missing: null, sentinels_are_missing: null, last_year: null}
  age: {kind: continuous, why: integers with many distinct values, unknown_is_missing: null, age: null, decimals: null, scientific: null, prefix: null, suffix: null, missing: null, maximum: null}
  sex: {kind: category, why: repeated text labels, unknown_is_missing: null, age: null}
  pregnant: {kind: flag, why: boolean values, unknown_is_missing: null, age: null}
  diabetes: {kind: flag, why: boolean values, unknown_is_missing: null, age: null}
  hypertension: {kind: flag, why: boolean values, unknown_is_missing: null, age: null}
  heart_failure: {kind: flag, why: boolean values, unknown_is_missing: null, age: null}
  prior_visits: {kind: count, why: integers whose frequency decreases from zero, unknown_is_missing: null, age: null, decimals: null, scientific: null, prefix: null, suffix: null, missing: null, maximum: null}
  complaint: {kind: category, why: repeated text labels, unknown_is_missing: null, age: null}
  triage: {kind: count, why: 'unsure: a few small integers, which may be category codes', unknown_is_missing: null, age: null, decimals: null, scientific: null, prefix: null, suffix: null, missing: null, maximum: null}
  heart_rate: {kind: continuous, why: integers with many distinct values, unknown_is_missing: null, age: null, decimals: null, scientific: null, prefix: null, suffix: null, missing: null, maximum: null}
  systolic: {kind: continuous, why: integers with many distinct values, unknown_is_missing: null, age: null, decimals: null, scientific: null, prefix: null, suffix: null, missing: null, maximum: null}
  temperature: {kind: continuous, why: non-integer numbers, unknown_is_missing: null, age: null, decimals: null, scientific: null, prefix: null, suffix: null, missing: null, maximum: null}
  lactate_tested: {kind: flag, why: boolean values, unknown_is_missing: null, age: null}
  lactate: {kind: continuous, why: non-integer numbers, unknown_is_missing: null, age: null, decimals: null, scientific: null, prefix: null, suffix: null, missing: null, maximum: null}
  diagnosis: {kind: code, why: column name and value format indicate ICD codes, unknown_is_missing: null, age: null}
  admitted: {kind: flag, why: boolean values, unknown_is_missing: null, age: null}
rules:
- {rule: determined, why: found in the data, column: complaint, by: diagnosis, part: null}
- rule: order
  why: found in the data
  columns: [arrived, left]
- rule: present
  why: found in the data
  column: lactate
  when: lactate_tested
  filled_at: ['1']
  empty_at: ['0']
find_rules: null
visits: null
