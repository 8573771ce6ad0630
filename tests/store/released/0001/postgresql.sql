SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;

SET default_tablespace = '';

SET default_table_access_method = heap;

CREATE TABLE public.accelerators (
    accelerator_type text NOT NULL COLLATE pg_catalog."C",
    vendor text NOT NULL COLLATE pg_catalog."C",
    memory_gb integer NOT NULL,
    aliases text NOT NULL COLLATE pg_catalog."C",
    since_revision bigint NOT NULL,
    until_revision bigint NOT NULL
);


CREATE TABLE public.alembic_version (
    version_num character varying(32) NOT NULL
);


CREATE TABLE public.demand (
    id bigint NOT NULL,
    job text NOT NULL COLLATE pg_catalog."C",
    base_model text NOT NULL COLLATE pg_catalog."C",
    stated_parent text NOT NULL COLLATE pg_catalog."C",
    stated_model_type text NOT NULL COLLATE pg_catalog."C",
    allow_compatible boolean NOT NULL,
    calls bigint NOT NULL,
    last_time bigint NOT NULL
);


CREATE TABLE public.events (
    revision bigint NOT NULL,
    "position" integer NOT NULL,
    "time" bigint NOT NULL,
    actor text NOT NULL COLLATE pg_catalog."C",
    action text NOT NULL COLLATE pg_catalog."C",
    name text NOT NULL COLLATE pg_catalog."C"
);


CREATE TABLE public.head (
    id bigint NOT NULL,
    revision bigint NOT NULL,
    "time" bigint NOT NULL
);


CREATE TABLE public.models (
    base_model text NOT NULL COLLATE pg_catalog."C",
    model_type text NOT NULL COLLATE pg_catalog."C",
    parameter_count bigint NOT NULL,
    num_attention_heads integer NOT NULL,
    derived_from text NOT NULL COLLATE pg_catalog."C",
    since_revision bigint NOT NULL,
    until_revision bigint NOT NULL
);


CREATE TABLE public.versions (
    name text NOT NULL COLLATE pg_catalog."C",
    shape text NOT NULL COLLATE pg_catalog."C",
    account text NOT NULL COLLATE pg_catalog."C",
    number integer NOT NULL,
    digest text NOT NULL COLLATE pg_catalog."C",
    create_revision bigint NOT NULL,
    create_time bigint NOT NULL,
    model_type text NOT NULL COLLATE pg_catalog."C",
    parameter_count bigint NOT NULL,
    public boolean NOT NULL,
    latest_validated boolean NOT NULL,
    validate_revision bigint NOT NULL,
    revoke_reason text NOT NULL COLLATE pg_catalog."C",
    pruned boolean NOT NULL,
    state text NOT NULL COLLATE pg_catalog."C",
    base_model text NOT NULL COLLATE pg_catalog."C",
    written_model_type text NOT NULL COLLATE pg_catalog."C",
    written_parameter_count bigint NOT NULL,
    trainer_mode text NOT NULL COLLATE pg_catalog."C",
    accelerator_type text NOT NULL COLLATE pg_catalog."C",
    node_count integer NOT NULL,
    accelerator_count integer NOT NULL,
    max_supported_context_length integer NOT NULL,
    base_model_weight_precision text NOT NULL COLLATE pg_catalog."C",
    trainer_image_tag text NOT NULL COLLATE pg_catalog."C",
    deployment_shape_version text NOT NULL COLLATE pg_catalog."C",
    deployment_image_tag text NOT NULL COLLATE pg_catalog."C",
    tensor_parallelism integer NOT NULL,
    pipeline_parallelism integer NOT NULL,
    context_parallelism integer NOT NULL,
    expert_parallelism integer NOT NULL,
    sequence_parallelism boolean NOT NULL,
    labels text NOT NULL COLLATE pg_catalog."C",
    evidence_kind text NOT NULL COLLATE pg_catalog."C",
    evidence_uri text NOT NULL COLLATE pg_catalog."C",
    evidence_note text NOT NULL COLLATE pg_catalog."C",
    evidence_tokens_per_second_per_accelerator double precision NOT NULL,
    folded_precision text NOT NULL COLLATE pg_catalog."C",
    since_revision bigint NOT NULL,
    until_revision bigint NOT NULL
);


COPY public.accelerators (accelerator_type, vendor, memory_gb, aliases, since_revision, until_revision) FROM stdin;
AMD_MI300X_192GB	AMD	192	["AMD Instinct MI300X","AMD_Instinct_MI300X_OAM","MI300X"]	0	9223372036854775807
AMD_MI325X_256GB	AMD	256	["AMD Instinct MI325X","AMD-Instinct-MI325X-OAM"]	0	9223372036854775807
AMD_MI350X_288GB	AMD	288	["AMD Instinct MI350X","AMD-Instinct-MI350X-OAM"]	0	9223372036854775807
AMD_MI355X_288GB	AMD	288	["AMD Instinct MI355X","AMD-Instinct-MI355X-OAM"]	0	9223372036854775807
GOOGLE_TPU_V5P_95GB	GOOGLE	95	["TPU-V5P","tpu-v5p-slice"]	0	9223372036854775807
GOOGLE_TPU_V6E_32GB	GOOGLE	32	["TPU-V6E","tpu-v6e-slice"]	0	9223372036854775807
GOOGLE_TPU_V7X_192GB	GOOGLE	192	["TPU-V7X","tpu7x"]	0	9223372036854775807
NVIDIA_A100_40GB	NVIDIA	40	["A100-40G","A100-40GB","A100-SXM4-40GB","NVIDIA A100-PCIE-40GB","NVIDIA A100-SXM4-40GB","nvidia-tesla-a100"]	0	9223372036854775807
NVIDIA_A100_80GB	NVIDIA	80	["A100-80G","A100-80GB","A100-80GB-SXM","A100-SXM4-80GB","NVIDIA A100 80GB PCIe","NVIDIA A100-SXM4-80GB","a100l"]	0	9223372036854775807
NVIDIA_A10G_24GB	NVIDIA	24	["A10G","NVIDIA A10G"]	0	9223372036854775807
NVIDIA_B200_180GB	NVIDIA	180	["B200","NVIDIA B200"]	0	9223372036854775807
NVIDIA_B300_288GB	NVIDIA	288	["B300","NVIDIA B300 SXM6 AC"]	0	9223372036854775807
NVIDIA_GB200	NVIDIA	186	["GB200"]	0	9223372036854775807
NVIDIA_GB300	NVIDIA	279	["GB300"]	0	9223372036854775807
NVIDIA_H100_80GB	NVIDIA	80	["H100-MEGA","H100-SXM","NVIDIA H100 80GB HBM3","h100","nvidia-h100-mega-80gb"]	0	9223372036854775807
NVIDIA_H100_96GB	NVIDIA	96	[]	0	9223372036854775807
NVIDIA_H100_NVL_94GB	NVIDIA	94	["H100-NVL","NVIDIA H100 NVL"]	0	9223372036854775807
NVIDIA_H100_PCIE_80GB	NVIDIA	80	["H100 PCIe","NVIDIA H100 PCIe"]	0	9223372036854775807
NVIDIA_H200_141GB	NVIDIA	141	["H200","H200-SXM","NVIDIA H200"]	0	9223372036854775807
NVIDIA_H200_NVL_141GB	NVIDIA	141	["NVIDIA H200 NVL"]	0	9223372036854775807
NVIDIA_L40S_48GB	NVIDIA	48	["NVIDIA L40S","l40s"]	0	9223372036854775807
NVIDIA_L4_24GB	NVIDIA	24	["L4","NVIDIA L4"]	0	9223372036854775807
NVIDIA_RTX4090_24GB	NVIDIA	24	["NVIDIA GeForce RTX 4090","RTX 4090","RTX4090"]	0	9223372036854775807
NVIDIA_RTXA6000_48GB	NVIDIA	48	["NVIDIA RTX A6000","RTX A6000","RTXA6000","a6000"]	0	9223372036854775807
NVIDIA_T4_16GB	NVIDIA	16	["T4","Tesla T4","nvidia-tesla-t4"]	0	9223372036854775807
ACME_X1		64	["x1"]	1	9223372036854775807
\.


COPY public.alembic_version (version_num) FROM stdin;
0001
\.


COPY public.demand (id, job, base_model, stated_parent, stated_model_type, allow_compatible, calls, last_time) FROM stdin;
7631570430186281011	{"base_model":"acme/tuned","alternative_accelerator_types":["NVIDIA_H100_80GB","ACME_X1"],"account":"acme"}	acme/tuned			f	1	1767225600000000
-7919342078303317979	{"base_model":"x","allow_compatible":true,"model":{"model_type":"llama","parameter_count":8000000000}}	x		llama	t	1	1767225600000000
4551688787544782346	{"base_model":"acme/base","lora_rank":8,"ranking":"SMALLEST_CONTEXT"}	acme/base			f	1	1767225600000000
\.


COPY public.events (revision, "position", "time", actor, action, name) FROM stdin;
1	0	1767225600000000	anonymous	CREATED	accelerators/ACME_X1
1	1	1767225600000000	anonymous	CREATED	models/acme/base
1	2	1767225600000000	anonymous	CREATED	models/acme/tuned
1	3	1767225600000000	anonymous	CREATED	accounts/acme/trainingShapes/full/versions/1
1	4	1767225600000000	anonymous	VALIDATED	accounts/acme/trainingShapes/full/versions/1
1	5	1767225600000000	anonymous	CREATED	accounts/acme/trainingShapes/rolled/versions/1
1	6	1767225600000000	anonymous	VALIDATED	accounts/acme/trainingShapes/rolled/versions/1
1	7	1767225600000000	anonymous	CREATED	accounts/gone/trainingShapes/pruned/versions/1
1	8	1767225600000000	anonymous	VALIDATED	accounts/gone/trainingShapes/pruned/versions/1
2	0	1767225600000001	anonymous	UPDATED	models/acme/base
2	1	1767225600000001	anonymous	CREATED	accounts/acme/trainingShapes/rolled/versions/2
2	2	1767225600000001	anonymous	VALIDATED	accounts/acme/trainingShapes/rolled/versions/2
3	0	1767225600000002	anonymous	CREATED	accounts/acme/trainingShapes/rolled/versions/3
3	1	1767225600000002	anonymous	UPDATED	accounts/acme/trainingShapes/rolled
3	2	1767225600000002	anonymous	VALIDATED	accounts/acme/trainingShapes/rolled/versions/3
4	0	1767225600000003	anonymous	REVOKED	accounts/acme/trainingShapes/rolled/versions/3
4	1	1767225600000003	anonymous	RESTORED	accounts/acme/trainingShapes/rolled/versions/2
5	0	1767225600000004	anonymous	CREATED	accounts/gone/trainingShapes/kept/versions/1
5	1	1767225600000004	anonymous	VALIDATED	accounts/gone/trainingShapes/kept/versions/1
5	2	1767225600000004	anonymous	REVOKED	accounts/gone/trainingShapes/pruned/versions/1
6	0	1767225600000005	anonymous	CREATED	accounts/acme/trainingShapes/draft/versions/1
\.


COPY public.head (id, revision, "time") FROM stdin;
1	6	1767225600000005
\.


COPY public.models (base_model, model_type, parameter_count, num_attention_heads, derived_from, since_revision, until_revision) FROM stdin;
acme/tuned		0	0	acme/base	1	9223372036854775807
acme/base	llama	8000000000	0		1	2
acme/base	llama	8000000000	32		2	9223372036854775807
\.


COPY public.versions (name, shape, account, number, digest, create_revision, create_time, model_type, parameter_count, public, latest_validated, validate_revision, revoke_reason, pruned, state, base_model, written_model_type, written_parameter_count, trainer_mode, accelerator_type, node_count, accelerator_count, max_supported_context_length, base_model_weight_precision, trainer_image_tag, deployment_shape_version, deployment_image_tag, tensor_parallelism, pipeline_parallelism, context_parallelism, expert_parallelism, sequence_parallelism, labels, evidence_kind, evidence_uri, evidence_note, evidence_tokens_per_second_per_accelerator, folded_precision, since_revision, until_revision) FROM stdin;
accounts/acme/trainingShapes/full/versions/1	accounts/acme/trainingShapes/full	acme	1	aa1b9f3ca69f5201f7b4331816cfc81b20e9487b8a0176cd8bc89e3244bd3cdb	1	1767225600000000	llama	8000000000	t	t	1		f	VALIDATED	acme/base		0	POLICY_TRAINER	ACME_X1	2	8	4096	Bf16	1.10	accounts/acme/deploymentShapes/d/versions/v1	2	2	2	2	4	t	[["note","é 'quoted'\\t\\\\"]]	PUBLISHED	https://example.com/runs/1	n	0.1	bf16	1	9223372036854775807
accounts/acme/trainingShapes/rolled/versions/1	accounts/acme/trainingShapes/rolled	acme	1	08bacfab4076f39ac4a22e34abe3324b2c902ce839cde3049113f2513fa6d141	1	1767225600000000	llama	8000000000	t	t	1		f	VALIDATED	acme/base		0	POLICY_TRAINER	NVIDIA_H100_80GB	1	8	4096					0	0	0	0	f	[]	RUN	https://example.com/runs/1		0		1	2
accounts/acme/trainingShapes/rolled/versions/1	accounts/acme/trainingShapes/rolled	acme	1	08bacfab4076f39ac4a22e34abe3324b2c902ce839cde3049113f2513fa6d141	1	1767225600000000	llama	8000000000	t	f	1		f	VALIDATED	acme/base		0	POLICY_TRAINER	NVIDIA_H100_80GB	1	8	4096					0	0	0	0	f	[]	RUN	https://example.com/runs/1		0		2	3
accounts/acme/trainingShapes/rolled/versions/2	accounts/acme/trainingShapes/rolled	acme	2	718bec2ce92237cd0a3d73ecffe5edd0904db6699ea58d916330e24669d6361c	2	1767225600000001	llama	8000000000	t	t	2		f	VALIDATED	acme/base		0	POLICY_TRAINER	NVIDIA_H100_80GB	2	8	4096					0	0	0	0	f	[]	RUN	https://example.com/runs/1		0		2	3
accounts/acme/trainingShapes/rolled/versions/1	accounts/acme/trainingShapes/rolled	acme	1	08bacfab4076f39ac4a22e34abe3324b2c902ce839cde3049113f2513fa6d141	1	1767225600000000	llama	8000000000	f	f	1		f	VALIDATED	acme/base		0	POLICY_TRAINER	NVIDIA_H100_80GB	1	8	4096					0	0	0	0	f	[]	RUN	https://example.com/runs/1		0		3	9223372036854775807
accounts/acme/trainingShapes/rolled/versions/2	accounts/acme/trainingShapes/rolled	acme	2	718bec2ce92237cd0a3d73ecffe5edd0904db6699ea58d916330e24669d6361c	2	1767225600000001	llama	8000000000	f	f	2		f	VALIDATED	acme/base		0	POLICY_TRAINER	NVIDIA_H100_80GB	2	8	4096					0	0	0	0	f	[]	RUN	https://example.com/runs/1		0		3	4
accounts/acme/trainingShapes/rolled/versions/3	accounts/acme/trainingShapes/rolled	acme	3	f4b12b73db0337870da54e7e438afdd9674795de988b3653fa2f1e0744c96669	3	1767225600000002	llama	8000000000	f	t	3		f	VALIDATED	acme/base		0	POLICY_TRAINER	NVIDIA_H100_80GB	3	8	4096					0	0	0	0	f	[]	RUN	https://example.com/runs/1		0		3	4
accounts/acme/trainingShapes/rolled/versions/2	accounts/acme/trainingShapes/rolled	acme	2	718bec2ce92237cd0a3d73ecffe5edd0904db6699ea58d916330e24669d6361c	2	1767225600000001	llama	8000000000	f	t	2		f	VALIDATED	acme/base		0	POLICY_TRAINER	NVIDIA_H100_80GB	2	8	4096					0	0	0	0	f	[]	RUN	https://example.com/runs/1		0		4	9223372036854775807
accounts/acme/trainingShapes/rolled/versions/3	accounts/acme/trainingShapes/rolled	acme	3	f4b12b73db0337870da54e7e438afdd9674795de988b3653fa2f1e0744c96669	3	1767225600000002	llama	8000000000	f	f	3	NaN loss	f	REVOKED	acme/base		0	POLICY_TRAINER	NVIDIA_H100_80GB	3	8	4096					0	0	0	0	f	[]	RUN	https://example.com/runs/1		0		4	9223372036854775807
accounts/gone/trainingShapes/pruned/versions/1	accounts/gone/trainingShapes/pruned	gone	1	d9b8fad50b6d61bb33e90c5a207b36e56fc3028255d754b1a995f5b49346626b	1	1767225600000000	llama	8000000000	t	t	1		f	VALIDATED	acme/base		0	LORA_TRAINER	NVIDIA_H100_80GB	1	8	4096					0	0	0	0	f	[]	RUN	https://example.com/runs/1		0		1	5
accounts/gone/trainingShapes/kept/versions/1	accounts/gone/trainingShapes/kept	gone	1	9a7ec8592beabac9a4784316e65b67cc6e12eba489ece82efbee1d958248095b	5	1767225600000004	llama	8000000000	t	t	5		f	VALIDATED	acme/base		0	FORWARD_ONLY	NVIDIA_H100_80GB	1	8	4096					0	0	0	0	f	[]	RUN	https://example.com/runs/1		0		5	9223372036854775807
accounts/gone/trainingShapes/pruned/versions/1	accounts/gone/trainingShapes/pruned	gone	1	d9b8fad50b6d61bb33e90c5a207b36e56fc3028255d754b1a995f5b49346626b	1	1767225600000000	llama	8000000000	t	f	1	pruned: left out of the applied catalog	t	REVOKED	acme/base		0	LORA_TRAINER	NVIDIA_H100_80GB	1	8	4096					0	0	0	0	f	[]	RUN	https://example.com/runs/1		0		5	9223372036854775807
accounts/acme/trainingShapes/draft/versions/1	accounts/acme/trainingShapes/draft	acme	1	57e074405f3b70be1365763deda72e9b89f5de6e67c69b49941aa3f85e385ed7	6	1767225600000005	llama	5	f	f	0		f	DRAFT	acme/base		5	POLICY_TRAINER	NVIDIA_H100_80GB	1	8	4096					0	0	0	0	f	[]				0		6	9223372036854775807
\.


ALTER TABLE ONLY public.accelerators
    ADD CONSTRAINT accelerators_pkey PRIMARY KEY (accelerator_type, until_revision);


ALTER TABLE ONLY public.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);


ALTER TABLE ONLY public.demand
    ADD CONSTRAINT demand_pkey PRIMARY KEY (id);


ALTER TABLE ONLY public.events
    ADD CONSTRAINT events_pkey PRIMARY KEY (revision, "position");


ALTER TABLE ONLY public.head
    ADD CONSTRAINT head_pkey PRIMARY KEY (id);


ALTER TABLE ONLY public.models
    ADD CONSTRAINT models_pkey PRIMARY KEY (base_model, until_revision);


ALTER TABLE ONLY public.versions
    ADD CONSTRAINT versions_pkey PRIMARY KEY (name, until_revision);


CREATE INDEX demand_by_calls ON public.demand USING btree (calls, last_time, id);


CREATE INDEX demand_by_model ON public.demand USING btree (base_model, allow_compatible);


CREATE INDEX demand_by_parent ON public.demand USING btree (stated_parent) WHERE (stated_parent <> ''::text);


CREATE INDEX demand_by_type ON public.demand USING btree (stated_model_type) WHERE (stated_model_type <> ''::text);


CREATE UNIQUE INDEX one_latest_a_shape ON public.versions USING btree (shape) WHERE ((until_revision = '9223372036854775807'::bigint) AND latest_validated);


CREATE UNIQUE INDEX one_version_a_digest ON public.versions USING btree (shape, digest) WHERE (until_revision = '9223372036854775807'::bigint);


CREATE INDEX versions_by_age ON public.versions USING btree (create_time, name);


CREATE INDEX versions_by_context ON public.versions USING btree (max_supported_context_length);


CREATE INDEX versions_by_family ON public.versions USING btree (model_type, parameter_count);


CREATE INDEX versions_by_model ON public.versions USING btree (base_model, trainer_mode);


