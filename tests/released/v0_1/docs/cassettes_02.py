import vcr

from thinkcheck import cassettes

my_vcr = cassettes.configure(vcr.VCR(cassette_library_dir="cassettes"))
