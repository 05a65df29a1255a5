# The operator's files. They name no path of the build, so a wheel or a moved prefix has them too.
deploydir = $(pkgdatadir)/deploy
dist_deploy_DATA = \
	deploy/alerts.yml \
	deploy/devpool-exporter.service \
	deploy/login-cap.sh \
	deploy/pod.yaml
dist_deploy_SCRIPTS = deploy/slurm-task-prolog.sh
