# The digits data that scikit-learn ships (see examples/digits), as digits.tar.gz and parts/*.tar.gz.
uv pip install --python python3 --no-deps --target package 'scikit-learn==1.7.*'
gzip -dc package/sklearn/datasets/data/digits.csv.gz >all.csv
mkdir data parts
head -n 1500 all.csv >data/train.csv
tail -n +1501 all.csv >data/test.csv
rm -r package all.csv
tar -czf digits.tar.gz -C data train.csv test.csv
tar -czf parts/train.tar.gz -C data train.csv
tar -czf parts/test.tar.gz -C data test.csv
