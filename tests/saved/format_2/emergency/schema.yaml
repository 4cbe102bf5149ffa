version: 1
patient_key: patient_id
patient_key_within: []
columns:
  patient_id:
    kind: identifier
    why: named like a patient key
    start: 200000
    unused: [200000, 999999999999999]
  arrived: {kind: date, why: spelled as dates, format: '%Y-%m-%d', unit: day, precision: month}
  left: {kind: date, why: spelled as dates, format: '%Y-%m-%d', unit: day, precision: month}
  age: {kind: continuous, why: whole numbers with many values, age: years, maximum: 90.0}
  sex: {kind: category, why: words that repeat}
  pregnant: {kind: flag, why: yes or no}
  diabetes: {kind: flag, why: yes or no}
  hypertension: {kind: flag, why: yes or no}
  heart_failure: {kind: flag, why: yes or no}
  prior_visits: {kind: count, why: whole numbers that grow rarer from zero}
  complaint: {kind: category, why: words that repeat}
  triage: {kind: count, why: 'unsure: a few small whole numbers, which may be codes'}
  heart_rate: {kind: continuous, why: whole numbers with many values}
  systolic: {kind: continuous, why: whole numbers with many values}
  temperature: {kind: continuous, why: numbers with fractions}
  lactate_tested: {kind: flag, why: yes or no}
  lactate: {kind: continuous, why: numbers with fractions}
  diagnosis: {kind: code, why: named and spelled like ICD codes}
  admitted: {kind: flag, why: yes or no}
rules:
- {rule: determined, why: found in the data, column: complaint, by: diagnosis}
- rule: order
  why: found in the data
  columns: [arrived, left]
- rule: present
  why: found in the data
  column: lactate
  when: lactate_tested
  filled_at: ['1']
  empty_at: ['0']
