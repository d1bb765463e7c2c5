//! What each strategy and each framework image adds to a job, as far as the configuration tells.

use indexmap::IndexMap;

use super::environment::object;
use super::mpi_options::CustomOptions;
use crate::base::error::Result;
use crate::base::python::{Object, Value};
use crate::dropin::sagemaker::spec::{
    Efa, FrameworkImage, Spec, Strategy, plugin_chooses_protocol,
};
use crate::job::launcher::Launcher;
use crate::job::plan::Mpi;

pub const TORCH_PORT: u16 = 7777;
const TORCHRUN_DEFAULT_MASTER: (&str, u16) = ("127.0.0.1", 29500);
const DATA_PARALLEL_PORT: u16 = 7592;
const XLA_WORKER_PORT: u16 = 43857;
const XLA_MESH_PORT: u16 = 53957;
const MIRRORED_PORT: u16 = 8890;
const TF_WORKER_PORT: u16 = 2222;
const TF_SERVER_PORT: u16 = 2223;

/// What the toolkit passes beyond trainit's own defaults.
const MPI_OPTIONS: &str = "-mca pml ob1 -mca btl ^openib";
const DATA_PARALLEL_OPTIONS: &str = "--oversubscribe -mca pml ob1 -mca btl ^openib";

pub struct StrategyOptions<'a> {
    spec: &'a Spec,
    pub launcher: Launcher,
    /// How many ranks this host holds.
    pub procs: u32,
    pub mpi: Mpi,
    pub vars: IndexMap<String, String>,
}

impl<'a> StrategyOptions<'a> {
    pub fn new(spec: &'a Spec) -> Result<Self> {
        let (launcher, mpi) = (Launcher::PROCESS, Mpi::default());
        let mut options = Self { spec, launcher, procs: 1, mpi, vars: [].into() };
        options.image();
        match spec.distribution.strategy {
            None => {}
            Some(Strategy::Mpi) => options.mpi()?,
            Some(Strategy::PytorchDdp | Strategy::DataParallel) => options.data_parallel()?,
            Some(Strategy::TorchDistributed) => options.torch_distributed()?,
            Some(Strategy::Xla) => options.xla()?,
            Some(Strategy::Mirrored) => options.mirrored(),
            Some(Strategy::ParameterServer) => options.parameter_server(),
        }
        Ok(options)
    }

    fn set(&mut self, name: &str, value: impl ToString) {
        self.vars.insert(name.into(), value.to_string());
    }

    /// For the tuning of network libraries, where the user's own value wins.
    fn suggest(&mut self, name: &str, value: impl ToString) {
        if self.spec.facts.var(name).is_none() {
            self.set(name, value);
        }
    }

    fn image(&mut self) {
        let spec = self.spec;
        match spec.image {
            None => {}
            Some(FrameworkImage::Pytorch) => {
                self.set("MASTER_ADDR", &spec.distribution.master);
                self.set("MASTER_PORT", TORCH_PORT);
                self.suggest("NCCL_SOCKET_IFNAME", &spec.config.resources.interface);
                self.suggest("NCCL_IB_DISABLE", 1);
                self.suggest("NCCL_DEBUG", "WARN");
            }
            Some(FrameworkImage::Tensorflow) => {
                self.set("TF_CPP_MIN_LOG_LEVEL", 1);
                self.set("S3_USE_HTTPS", 1);
                self.set("S3_REGION", spec.region.as_deref().unwrap_or_default());
            }
        }
    }

    fn mpi(&mut self) -> Result<()> {
        let config = &self.spec.config;
        self.mpi.num_procs = config.hyperparameters.count("sagemaker_mpi_num_processes")?;
        self.suggest("NCCL_MIN_NRINGS", 4);
        self.efa(&config.resources.instance_type);
        self.mpirun(MPI_OPTIONS, "sagemaker_mpi_custom_mpi_options")
    }

    fn data_parallel(&mut self) -> Result<()> {
        let Spec { config, distribution, .. } = self.spec;
        let instance_type = config.hyperparameters.text("sagemaker_instance_type");
        let instance_type = instance_type.as_ref().unwrap_or(&config.resources.instance_type);
        if distribution.hosts.len() > 1 {
            self.set("SMDATAPARALLEL_USE_HOMOGENEOUS", 1);
            self.set("SMDATAPARALLEL_SERVER_ADDR", &distribution.master);
            self.set("SMDATAPARALLEL_SERVER_PORT", DATA_PARALLEL_PORT);
            self.set("SAGEMAKER_INSTANCE_TYPE", instance_type);
        } else {
            self.set("SMDATAPARALLEL_USE_SINGLENODE", 1);
        }
        self.suggest("FI_PROVIDER", "efa");
        self.suggest("RDMAV_FORK_SAFE", 1);
        self.efa(instance_type);
        self.mpirun(DATA_PARALLEL_OPTIONS, "sagemaker_distributed_dataparallel_custom_mpi_options")
    }

    /// Comes last, so that the custom options replace all else.
    fn mpirun(&mut self, defaults: &str, custom_key: &str) -> Result<()> {
        let config = &self.spec.config;
        let custom = CustomOptions::read(&config.hyperparameters, custom_key)?;
        self.launcher = Launcher::MPI;
        self.procs = self.spec.processes_per_host()?;
        self.suggest("NCCL_SOCKET_IFNAME", &config.resources.interface);
        self.suggest("NCCL_DEBUG", "INFO");
        self.vars.extend(custom.variables);
        self.mpi.options = defaults.split(' ').map(String::from).chain(custom.options).collect();
        Ok(())
    }

    fn efa(&mut self, instance_type: &str) -> Efa {
        let efa = self.spec.hardware.efa(instance_type);
        if efa >= Efa::Present {
            self.suggest("FI_PROVIDER", "efa");
            self.simple_protocol(instance_type);
        }
        if efa == Efa::Rdma {
            self.suggest("FI_EFA_USE_DEVICE_RDMA", 1);
        }
        efa
    }

    fn simple_protocol(&mut self, instance_type: &str) {
        if !plugin_chooses_protocol(instance_type) {
            self.suggest("NCCL_PROTO", "simple");
        }
    }

    fn torch_distributed(&mut self) -> Result<()> {
        let resources = &self.spec.config.resources;
        self.procs = self.spec.processes_per_host()?;
        if self.spec.compiles_for_neuron() {
            self.launcher = Launcher::NODE;
        }
        let distribution = &self.spec.distribution;
        let (address, port) = match distribution.hosts.len() {
            1 => TORCHRUN_DEFAULT_MASTER,
            _ => (&*distribution.master, TORCH_PORT),
        };
        self.set("MASTER_ADDR", address);
        self.set("MASTER_PORT", port);
        self.suggest("NCCL_SOCKET_IFNAME", &resources.interface);
        self.simple_protocol(&resources.instance_type);
        if self.efa(&resources.instance_type) == Efa::Rdma {
            self.suggest("RDMAV_FORK_SAFE", 1);
        }
        Ok(())
    }

    fn xla(&mut self) -> Result<()> {
        let Spec { distribution, hardware, .. } = self.spec;
        if hardware.gpus == 0 {
            let hint = "`nvidia-smi --list-gpus` shows none; use a GPU instance type";
            return Err(self.spec.refusal(Strategy::Xla, "needs a GPU").hint(hint));
        }
        let worker = |(index, host)| format!("localservice:{index};{host}:{XLA_WORKER_PORT}");
        let workers: Vec<_> = distribution.hosts.iter().enumerate().map(worker).collect();
        self.launcher = Launcher::NODE;
        self.procs = hardware.gpus;
        self.suggest("NCCL_DEBUG", "info");
        self.simple_protocol(&self.spec.config.resources.instance_type);
        self.suggest("FI_EFA_USE_DEVICE_RDMA", 1);
        self.set("OFI_NCCL_NIC_DUP_CONNS", hardware.gpus);
        self.set("GPU_NUM_DEVICES", hardware.gpus);
        self.set("XRT_HOST_ORDINAL", self.spec.host_rank());
        self.set("XRT_SHARD_WORLD_SIZE", workers.len());
        self.set("XRT_WORKERS", workers.join("|"));
        if workers.len() > 1 {
            let mesh = format!("{}:{XLA_MESH_PORT}", distribution.master);
            self.set("XRT_MESH_SERVICE_ADDRESS", mesh);
        }
        Ok(())
    }

    fn mirrored(&mut self) {
        let cluster = object([("worker", endpoints(&self.spec.distribution.hosts, MIRRORED_PORT))]);
        self.tf_config(cluster, "worker", self.spec.host_rank());
    }

    fn parameter_server(&mut self) {
        let hosts = &self.spec.distribution.hosts;
        let cluster = object([
            ("master", endpoints(&hosts[..1], TF_WORKER_PORT)),
            ("worker", endpoints(&hosts[1..], TF_WORKER_PORT)),
            ("ps", endpoints(hosts, TF_SERVER_PORT)),
        ]);
        match self.spec.host_rank() {
            0 => self.tf_config(cluster, "master", 0),
            rank => self.tf_config(cluster, "worker", rank - 1),
        }
    }

    fn tf_config(&mut self, cluster: Object, task_type: &str, index: u32) {
        let task = object([("index", index.into()), ("type", task_type.into())]);
        let config =
            [("cluster", cluster.into()), ("environment", "cloud".into()), ("task", task.into())];
        self.set("TF_CONFIG", Value::Object(object(config)).to_spaced_json());
    }
}

fn endpoints(hosts: &[String], port: u16) -> Value {
    Value::list(hosts.iter().map(|host| format!("{host}:{port}")))
}
