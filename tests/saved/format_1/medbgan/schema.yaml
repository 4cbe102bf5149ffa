version: 1
patient_key: patient_id
columns:
  patient_id: {kind: identifier, why: named like a patient key, start: 200000}
  arrived: {kind: date, why: spelled as dates, format: '%Y-%m-%d', unit: day}
  left: {kind: date, why: spelled as dates, format: '%Y-%m-%d', unit: day}
  age: {kind: continuous, why: whole numbers with many values}
  sex: {kind: category, why: words that repeat}
  pregnant: {kind: flag, why: yes or no}
  diabetes: {kind: flag, why: yes or no}
  hypertension: {kind: flag, why: yes or no}
  heart_failure: {kind: flag, why: yes or no}
rules:
- rule: order
  why: found in the data
  columns: [arrived, left]
