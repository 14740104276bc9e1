//! candle's quantized products, whose workspaces it replaces as they grow.

use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{DType, Device, Module, Result, Tensor};
use graphpool_candle::{Tree, install};

use super::transient;
use crate::common::values;
use crate::common::weights::random;

crate::tests![graphs_outlive_their_workspace, a_tree_replays_them, reloading_does_not_grow];

struct Layers(Vec<QMatMul>);

impl Layers {
    fn new(device: &Device) -> Result<Self> {
        let layer = |dtype| {
            QMatMul::from_qtensor(QTensor::quantize(&random("layer", (512, 512), device)?, dtype)?)
        };
        [GgmlDType::Q8_0, GgmlDType::Q4K, GgmlDType::Q4_0]
            .map(layer)
            .into_iter()
            .collect::<Result<_>>()
            .map(Self)
    }

    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        self.0.iter().try_fold(input.clone(), |hidden, layer| layer.forward(&hidden)?.silu())
    }
}

fn batch(rows: usize, device: &Device) -> Result<Tensor> {
    random("batch", (rows, 512), device)
}

fn graphs_outlive_their_workspace(device: &Device) -> Result<()> {
    let (layers, graphs, mut all) = (Layers::new(device)?, transient(device)?, Vec::new());
    for rows in 1..=30 {
        let input = batch(rows, device)?;
        let (graph, output) = graphs.capture(format!("batch {rows}"), || layers.forward(&input))?;
        assert!(graph.audit().is_clean(), "{}", graph.audit());
        all.push((input, graph, output));
    }
    layers.forward(&batch(3200, device)?)?;
    for (_, graph, _) in [&all[0], &all[29]] {
        assert!(graph.pins().iter().any(|pin| pin.dropped), "candle has replaced its workspace");
    }
    let later = (0..100)
        .map(|index| Tensor::ones(1 << (8 + index % 10), DType::U8, device))
        .collect::<Result<Vec<_>>>()?;

    for (input, graph, output) in &all {
        graph.replay()?;
        assert!(values(&output.lend()?)? == values(&layers.forward(input)?)?, "{}", graph.name());
    }
    assert!(values(&Tensor::cat(&later, 0)?)?.iter().all(|&value| value == 1.0));
    Ok(())
}

fn a_tree_replays_them(device: &Device) -> Result<()> {
    let (layers, mut tree) = (Layers::new(device)?, Tree::new(device)?);
    for rows in [1, 4, 20, 300, 1, 20].into_iter().flat_map(|rows| [rows; 10]) {
        let input = batch(rows, device)?;
        let outputs = tree.run((), [&input], |x| Ok(vec![layers.forward(&x[0])?]))?;
        assert!(values(&outputs[0].lend()?)? == values(&layers.forward(&input)?)?);
    }
    assert!(tree.stats().replays >= 36, "{:?}", tree.stats());
    Ok(())
}

fn reloading_does_not_grow(device: &Device) -> Result<()> {
    let alloc = install(device)?;
    let mut sizes = Vec::new();
    for _ in 0..10 {
        {
            let (layers, graphs) = (Layers::new(device)?, transient(device)?);
            for input in [batch(1, device)?, batch(20, device)?] {
                graphs.capture("step", || layers.forward(&input))?.0.replay()?;
            }
        }
        alloc.trim().unwrap();
        sizes.push((
            alloc.stats().allocated_bytes,
            alloc.stats().reserved_bytes,
            alloc.device().free_bytes().unwrap(),
        ));
    }
    assert!(
        sizes[1..].iter().all(|&(live, reserved, free)| live == sizes[0].0
            && reserved <= sizes[0].1
            && free >= sizes[1].2),
        "{sizes:?}"
    );
    Ok(())
}
