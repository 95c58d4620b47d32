-- A study.db in format 1. Every later release must read it, so never regenerate this file.
BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('v3.2.0.a');
CREATE TABLE studies (
	study_id INTEGER NOT NULL,
	study_name VARCHAR(512) NOT NULL,
	PRIMARY KEY (study_id)
);
INSERT INTO "studies" VALUES(1,'task');
INSERT INTO "studies" VALUES(2,'task/SGD/tuning');
INSERT INTO "studies" VALUES(3,'task/SGD/final');
CREATE TABLE study_directions (
	study_direction_id INTEGER NOT NULL,
	direction VARCHAR(8) NOT NULL,
	study_id INTEGER NOT NULL,
	objective INTEGER NOT NULL,
	PRIMARY KEY (study_direction_id),
	UNIQUE (study_id, objective),
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_directions" VALUES(1,'MINIMIZE',1,0);
INSERT INTO "study_directions" VALUES(2,'MINIMIZE',2,0);
INSERT INTO "study_directions" VALUES(3,'MINIMIZE',3,0);
CREATE TABLE study_system_attributes (
	study_system_attribute_id INTEGER NOT NULL,
	study_id INTEGER,
	"key" VARCHAR(512),
	value_json TEXT,
	PRIMARY KEY (study_system_attribute_id),
	UNIQUE (study_id, "key"),
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
CREATE TABLE study_user_attributes (
	study_user_attribute_id INTEGER NOT NULL,
	study_id INTEGER,
	"key" VARCHAR(512),
	value_json TEXT,
	PRIMARY KEY (study_user_attribute_id),
	UNIQUE (study_id, "key"),
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_user_attributes" VALUES(1,1,'manifest','{"settings": {"task": "task", "the task''s code": "b22ca92e8c5e", "the task''s data": "cbb4dcd036d1", "batch size": 8, "epochs": 1, "trials": 3, "device": "cpu"}, "contestants": {"SGD": "nesterov.torch.SGD(lr=(0.0001, 10.0))"}, "seeds": 1, "format": 1}');
CREATE TABLE trial_heartbeats (
	trial_heartbeat_id INTEGER NOT NULL,
	trial_id INTEGER NOT NULL,
	heartbeat DATETIME NOT NULL,
	PRIMARY KEY (trial_heartbeat_id),
	UNIQUE (trial_id),
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_intermediate_values (
	trial_intermediate_value_id INTEGER NOT NULL,
	trial_id INTEGER NOT NULL,
	step INTEGER NOT NULL,
	intermediate_value FLOAT,
	intermediate_value_type VARCHAR(7) NOT NULL,
	PRIMARY KEY (trial_intermediate_value_id),
	UNIQUE (trial_id, step),
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_params (
	param_id INTEGER NOT NULL,
	trial_id INTEGER,
	param_name VARCHAR(512),
	param_value FLOAT,
	distribution_json TEXT,
	PRIMARY KEY (param_id),
	UNIQUE (trial_id, param_name),
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_params" VALUES(1,1,'lr',0.0001,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.0001, "high": 10.0, "log": true}}');
INSERT INTO "trial_params" VALUES(2,2,'lr',0.032,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.0001, "high": 10.0, "log": true}}');
INSERT INTO "trial_params" VALUES(3,3,'lr',10.0,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.0001, "high": 10.0, "log": true}}');
INSERT INTO "trial_params" VALUES(4,4,'lr',0.032,'{"name": "FloatDistribution", "attributes": {"step": null, "low": 0.032, "high": 0.032, "log": true}}');
CREATE TABLE trial_system_attributes (
	trial_system_attribute_id INTEGER NOT NULL,
	trial_id INTEGER,
	"key" VARCHAR(512),
	value_json TEXT,
	PRIMARY KEY (trial_system_attribute_id),
	UNIQUE (trial_id, "key"),
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_user_attributes (
	trial_user_attribute_id INTEGER NOT NULL,
	trial_id INTEGER,
	"key" VARCHAR(512),
	value_json TEXT,
	PRIMARY KEY (trial_user_attribute_id),
	UNIQUE (trial_id, "key"),
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_user_attributes" VALUES(1,1,'index','0');
INSERT INTO "trial_user_attributes" VALUES(2,1,'run','{"lr": 0.0001, "seed": 0, "epochs": [{"steps": 8, "seconds": 0.006929841000101078, "train_loss": 3.679712012410164, "val_loss": 4.876983940601349}], "diverged": false, "machine": "x86_64 cpu, threads: 1, torch 2.13.0+cpu", "outputs": null}');
INSERT INTO "trial_user_attributes" VALUES(3,2,'index','1');
INSERT INTO "trial_user_attributes" VALUES(4,2,'run','{"lr": 0.032, "seed": 0, "epochs": [{"steps": 8, "seconds": 0.0021204839999882097, "train_loss": 2.6349539384245872, "val_loss": 1.5698162913322449}], "diverged": false, "machine": "x86_64 cpu, threads: 1, torch 2.13.0+cpu", "outputs": null}');
INSERT INTO "trial_user_attributes" VALUES(5,3,'index','2');
INSERT INTO "trial_user_attributes" VALUES(6,3,'run','{"lr": 10.0, "seed": 0, "epochs": [], "diverged": true, "machine": "x86_64 cpu, threads: 1, torch 2.13.0+cpu", "outputs": null}');
INSERT INTO "trial_user_attributes" VALUES(7,4,'index','1');
INSERT INTO "trial_user_attributes" VALUES(8,4,'run','{"lr": 0.032, "seed": 1, "epochs": [{"steps": 8, "seconds": 0.006485558000122182, "train_loss": 3.229640781879425, "val_loss": 2.2928064465522766}], "diverged": false, "machine": "x86_64 cpu, threads: 1, torch 2.13.0+cpu", "outputs": null}');
CREATE TABLE trial_values (
	trial_value_id INTEGER NOT NULL,
	trial_id INTEGER NOT NULL,
	objective INTEGER NOT NULL,
	value FLOAT,
	value_type VARCHAR(7) NOT NULL,
	PRIMARY KEY (trial_value_id),
	UNIQUE (trial_id, objective),
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_values" VALUES(1,1,0,4.87698394060134887695e+00,'FINITE');
INSERT INTO "trial_values" VALUES(2,2,0,1.56981629133224487304e+00,'FINITE');
INSERT INTO "trial_values" VALUES(3,3,0,NULL,'INF_POS');
INSERT INTO "trial_values" VALUES(4,4,0,2.29280644655227661132e+00,'FINITE');
CREATE TABLE trials (
	trial_id INTEGER NOT NULL,
	number INTEGER,
	study_id INTEGER,
	state VARCHAR(8) NOT NULL,
	datetime_start DATETIME,
	datetime_complete DATETIME,
	PRIMARY KEY (trial_id),
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "trials" VALUES(1,0,2,'COMPLETE','2027-01-02 12:26:17.544547','2027-01-02 12:26:17.613528');
INSERT INTO "trials" VALUES(2,1,2,'COMPLETE','2027-01-02 12:26:17.634124','2027-01-02 12:26:17.663342');
INSERT INTO "trials" VALUES(3,2,2,'COMPLETE','2027-01-02 12:26:17.679248','2027-01-02 12:26:17.704260');
INSERT INTO "trials" VALUES(4,0,3,'COMPLETE','2027-01-02 12:26:17.718946','2027-01-02 12:26:17.741708');
CREATE TABLE version_info (
	version_info_id INTEGER NOT NULL,
	schema_version INTEGER,
	library_version VARCHAR(256),
	PRIMARY KEY (version_info_id),
	CHECK (version_info_id=1)
);
INSERT INTO "version_info" VALUES(1,12,'5.1.0');
CREATE UNIQUE INDEX ix_studies_study_name ON studies (study_name);
CREATE INDEX ix_trials_study_id ON trials (study_id);
COMMIT;
