//! Several threads on one `Device`.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use candle_core::{DType, Device, Result, Tensor};
use graphpool_candle::llama::Request;
use graphpool_candle::{Tree, install};

use crate::common::stock::{Embedder, VOCABULARY};
use crate::common::weights::Weights;
use crate::common::{assert_close, row, tokens, values};
use crate::serving::{engine, serve};

crate::tests![
    tensors_can_be_dropped_anywhere,
    threads_multiply_beside_trees_and_share_one,
    each_thread_can_have_an_engine,
];

fn tensors_can_be_dropped_anywhere(device: &Device) -> Result<()> {
    let alloc = install(device)?;
    fn elsewhere<T: Send>(body: impl FnOnce() -> T + Send) -> T {
        std::thread::scope(|scope| scope.spawn(body).join().unwrap())
    }
    thread_local!(static AT_EXIT: std::cell::Cell<Option<Tensor>> = const { std::cell::Cell::new(None) });

    let ones = Tensor::ones((2048, 2048), DType::F32, device)?;
    let slow_sum =
        |x: &Tensor| (0..10).try_fold(x.clone(), |y, _| y.matmul(x)? / 2048.0)?.mean_all();
    for _ in 0..8 {
        // Work that reads it is still queued here when a thread with no context drops it.
        let input = ones.copy()?;
        let mean = slow_sum(&input)?;
        elsewhere(|| drop(input));
        let _over = [ones.zeros_like()?, elsewhere(|| ones.zeros_like())?];
        assert_eq!(values(&mean)?, [1.0]);

        // And here, on a thread that has exited.
        let (input, mean) = elsewhere(|| {
            AT_EXIT.set(Some(ones.copy()?));
            let input = ones.copy()?;
            slow_sum(&input).map(|mean| (input, mean))
        })?;
        drop(input);
        alloc.trim().unwrap();
        let _over = ones.zeros_like()?;
        device.as_cuda_device()?.cuda_stream().context().synchronize().unwrap();
        assert_eq!(values(&mean)?, [1.0]);
    }
    Ok(())
}

fn threads_multiply_beside_trees_and_share_one(device: &Device) -> Result<()> {
    let model = Embedder::new(Weights::default().builder(DType::F32, device))?;
    let embed = |tokens: &Tensor| model.embed(tokens, &tokens.ones_like()?);
    let input =
        |request: usize| row(&tokens(request as u64, 8 + request % 6 * 7, VOCABULARY), device);
    let expected =
        (0..60).map(|request| values(&embed(&input(request)?)?)).collect::<Result<Vec<_>>>()?;

    let through = |tree: Option<&Mutex<Tree<()>>>| {
        for (request, expected) in expected.iter().enumerate() {
            let input = input(request)?;
            let embedding = match tree {
                Some(tree) => {
                    tree.lock().unwrap().run((), [&input], |x| Ok(vec![embed(&x[0])?]))?[0]
                        .lend()?
                }
                None => embed(&input)?,
            };
            assert_close(&values(&embedding)?, expected, 1e-5);
        }
        Ok::<_, candle_core::Error>(())
    };
    let (shared, own) = (Mutex::new(Tree::new(device)?), Mutex::new(Tree::new(device)?));
    let has_ended = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let eager = scope.spawn(|| {
            (0..).take_while(|_| !has_ended.load(Relaxed)).try_for_each(|_| through(None))
        });
        let through = &through;
        let workers =
            [&shared, &shared, &shared, &own].map(|tree| scope.spawn(move || through(Some(tree))));
        let results = workers.map(|worker| worker.join());
        has_ended.store(true, Relaxed);
        results.into_iter().chain([eager.join()]).try_for_each(|result| result.unwrap())
    })?;
    for tree in [shared, own] {
        let stats = tree.into_inner().unwrap().stats();
        assert!(stats.replays > 30 && stats.divergences == 0, "{stats:?}");
    }
    Ok(())
}

fn each_thread_can_have_an_engine(device: &Device) -> Result<()> {
    let request = |index: usize| Request::new(tokens(index as u64, 1 + 9 * index, VOCABULARY), 60);
    let requests: Vec<_> = (0..12).map(request).collect();
    let answers = || serve(&mut engine(4, device)?, &requests);
    let expected = answers()?;
    std::thread::scope(|scope| {
        for worker in [(); 4].map(|()| scope.spawn(answers)) {
            assert!(worker.join().unwrap()? == expected);
        }
        Ok(())
    })
}
