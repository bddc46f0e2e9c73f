# Unless it finds this file in its home folder, a Ray head asks the metadata addresses of three clouds
# where it is running, even with usage statistics off.
{}
