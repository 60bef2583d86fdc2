"""Scripts in the style of Keras's guides. `wrap` is `adapters.Model`, or does nothing.

Each returns its model and the figures that it would print.
"""

import keras
import numpy as np
from keras import layers, ops

rng = np.random.default_rng(0)
X = rng.normal(size=(96, 6)).astype("float32")
CLASSES = (X[:, 0] > 0).astype("int32") + (X[:, 1] > 0.5)
YES = (X[:, 0] + X[:, 2] > 0.6).astype("float32")
AMOUNTS = X[:, :2].sum(1) + 0.1 * rng.normal(size=96).astype("float32")
IMAGES = rng.uniform(size=(96, 6, 6, 1)).astype("float32") + CLASSES[:, None, None, None] / 4
TOKENS = rng.integers(1, 9, (96, 5)) * (np.arange(5) < rng.integers(1, 6, (96, 1)))
PLAIN = {"shuffle": False, "verbose": 0}


def convnet(wrap, folder):
    model = keras.Sequential(
        [
            keras.Input((6, 6, 1)),
            layers.Conv2D(4, 3, activation="relu"),
            layers.BatchNormalization(),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(3, activation="softmax"),
        ]
    )
    y = keras.utils.to_categorical(CLASSES, 3)
    model.compile(loss="categorical_crossentropy", optimizer="adam", metrics=["accuracy"])
    model = wrap(model)
    model.summary()
    history = model.fit(IMAGES, y, batch_size=16, epochs=3, validation_split=1 / 6, **PLAIN)
    score = model.evaluate(IMAGES[:16], y[:16], verbose=0)
    return model, history.history | {"test loss": score[0], "test accuracy": score[1]}


def rare_events(wrap, folder):
    hidden = layers.Dense(
        8,
        activation="tanh",
        kernel_regularizer=keras.regularizers.L2(0.01),
        kernel_constraint=keras.constraints.MaxNorm(0.5),
        activity_regularizer=keras.regularizers.L1(1e-3),
    )
    model = keras.Sequential([keras.Input((6,)), hidden, layers.Dense(1, activation="sigmoid")])
    metrics = [
        "accuracy",
        keras.metrics.FalseNegatives(name="fn"),
        keras.metrics.Precision(name="precision"),
        keras.metrics.AUC(curve="PR", name="prc"),
    ]
    model.compile(keras.optimizers.Adam(1e-2, clipnorm=1.0), "binary_crossentropy", metrics=metrics)
    model = wrap(model)
    history = model.fit(X, YES, epochs=4, validation_data=(X[:32], YES[:32]), **PLAIN)
    return model, history.history | {"list": model.evaluate(X, YES, verbose=0)}


def several_outputs(wrap, folder):
    title, tags = keras.Input((4,), name="title"), keras.Input((2,), name="tags")
    features = layers.Dense(8, "relu")(layers.concatenate([title, tags]))
    priority = layers.Dense(1, name="priority")(features)
    department = layers.Dense(3, name="department")(features)
    model = keras.Model([title, tags], [priority, department])
    model.compile(
        optimizer=keras.optimizers.RMSprop(1e-2),
        loss={
            "department": keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            "priority": keras.losses.Huber(),
        },
        loss_weights={"priority": 1.0, "department": 0.2},
        metrics=[[keras.metrics.RootMeanSquaredError(name="rmse"), "mae"], ["accuracy"]],
    )
    model = wrap(model)
    x, y = {"title": X[:, :4], "tags": X[:, 4:]}, {"priority": AMOUNTS, "department": CLASSES}
    history = model.fit(x, y, epochs=3, **PLAIN)
    scores = model.evaluate([X[:, :4], X[:, 4:]], [AMOUNTS, CLASSES], verbose=0)
    return model, history.history | {"list": scores}


def padded_sequences(wrap, folder):
    tokens = keras.Input((None,), dtype="int32")
    words = layers.Embedding(9, 4, mask_zero=True)(tokens)
    states = layers.Add()([words, layers.MultiHeadAttention(1, 4, use_bias=False)(words, words)])
    model = keras.Model(tokens, layers.Dense(3, "softmax")(states))
    model.compile("nadam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model = wrap(model)
    tags = np.where(TOKENS > 0, TOKENS % 3, 2)
    history = model.fit(TOKENS, tags, batch_size=96, epochs=5, **PLAIN)
    return model, history.history


def transfer_learning(wrap, folder):
    base = keras.Sequential([keras.Input((6,)), layers.Dense(8), layers.BatchNormalization()])
    base.trainable = False
    inputs = keras.Input((6,))
    model = keras.Model(inputs, layers.Dense(1)(layers.ReLU()(base(inputs))))
    model.compile(
        optimizer=keras.optimizers.Adam(1e-2),
        loss=keras.losses.BinaryCrossentropy(from_logits=True),
        metrics=[keras.metrics.BinaryAccuracy(threshold=0.0)],
    )
    model = wrap(model)
    first = model.fit(X, YES, epochs=2, **PLAIN).history
    base.trainable = True
    model.compile(
        optimizer=keras.optimizers.SGD(0.05, momentum=0.9),
        loss=keras.losses.BinaryCrossentropy(from_logits=True),
        metrics=[keras.metrics.BinaryAccuracy(threshold=0.0)],
        jit_compile=True,
    )
    second = model.fit(X, YES, epochs=4, initial_epoch=2, **PLAIN).history
    return model, {name: first[name] + second[name] for name in first}


def built_in_callbacks(wrap, folder):
    model = keras.Sequential([keras.Input((6,)), layers.Dense(8, "relu"), layers.Dense(1)])
    model.compile(keras.optimizers.AdamW(0.05), "mse", metrics=["mae"])
    model = wrap(model)
    callbacks = [
        keras.callbacks.EarlyStopping("val_mae", patience=3, restore_best_weights=True),
        keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=1),
        keras.callbacks.ModelCheckpoint(folder / "best.keras", save_best_only=True),
        keras.callbacks.CSVLogger(folder / "log.csv"),
        keras.callbacks.TerminateOnNaN(),
    ]
    unrelated = X[:32], AMOUNTS[32:64]
    history = model.fit(
        X, AMOUNTS, epochs=30, validation_data=unrelated, callbacks=callbacks, **PLAIN
    )
    assert len(history.epoch) < 30
    best = keras.saving.load_model(folder / "best.keras")
    rows = len((folder / "log.csv").read_text().splitlines())
    state = np.concatenate([np.ravel(variable) for variable in best.optimizer.variables])
    return model, history.history | {"best": best(X[:4]), "its optimizer": state, "rows": rows}


def own_callbacks(wrap, folder):
    class Watch(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.losses, self.norms, self.rates = [], [], []

        def on_train_batch_end(self, batch, logs=None):
            self.losses.append(logs["loss"])

        def on_epoch_end(self, epoch, logs=None):
            head = self.model.get_layer("head")
            self.norms.append(np.linalg.norm(head.get_weights()[0]))
            head.set_weights([0.9 * weight for weight in head.get_weights()])
            self.rates.append(float(self.model.optimizer.learning_rate.numpy()))
            self.model.stop_training = epoch == 2

    model = keras.Sequential([layers.Input((6,)), layers.Dense(1, "exponential", name="head")])
    model.compile(keras.optimizers.SGD(0.05), "poisson")
    model = wrap(model)
    watch, halve = Watch(), keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    history = model.fit(X, CLASSES, epochs=9, callbacks=[halve, watch], **PLAIN)
    model.optimizer.learning_rate = 0.02
    model.fit(X, CLASSES, **PLAIN)
    seen = {"batches": watch.losses, "norms": watch.norms, "rates": watch.rates}
    return model, history.history | seen | {"iterations": model.optimizer.iterations.numpy()}


def own_loss_and_metric(wrap, folder):
    class Centered(keras.losses.Loss):
        def call(self, y_true, y_pred):
            return ops.mean(ops.square(y_true - y_pred) + 0.1 * ops.square(0.5 - y_pred), axis=-1)

    class Hits(keras.metrics.Metric):
        def __init__(self):
            super().__init__(name="hits")
            self.hits = self.add_variable(shape=(), initializer="zeros")

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.hits.assign_add(ops.sum(ops.argmax(y_true, -1) == ops.argmax(y_pred, -1)))

        def result(self):
            return self.hits.value

    def worst_miss(labels, guesses):
        return ops.max(ops.abs(labels - guesses), axis=-1)

    model = keras.Sequential([keras.Input((6,)), layers.Dense(8, "gelu"), layers.Dense(3)])
    schedule = keras.optimizers.schedules.ExponentialDecay(0.05, decay_steps=3, decay_rate=0.5)
    optimizer = keras.optimizers.AdamW(schedule, weight_decay=0.5, use_ema=True, ema_momentum=0.8)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    model.compile(optimizer, Centered(), metrics=[Hits(), worst_miss])
    model = wrap(model)
    return model, model.fit(X, np.eye(3)[CLASSES], epochs=3, **PLAIN).history


def distillation(wrap, folder):
    class Distiller(keras.Model):
        def __init__(self, student, teacher):
            super().__init__()
            self.student, self.teacher = student, teacher
            self.gap = keras.metrics.Mean(name="gap")

        def call(self, x):
            return self.student(x)

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            soft = ops.softmax(self.teacher(x) / 3), ops.softmax(y_pred / 3)
            gap = keras.losses.KLDivergence()(*soft)
            self.gap.update_state(gap)
            return super().compute_loss(x, y, y_pred, sample_weight, training) + 9 * gap

    teacher = keras.Sequential([keras.Input((6,)), layers.Dense(3)])
    student = keras.Sequential([keras.Input((6,)), layers.Dense(3, kernel_regularizer="l2")])
    teacher.trainable = False
    model = Distiller(student, teacher)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.02), loss, metrics=["sparse_categorical_accuracy"])
    model = wrap(model)
    return model, model.fit(X, CLASSES, epochs=3, validation_data=(X, CLASSES), **PLAIN).history


def data_set(wrap, folder):
    class Rotating(keras.utils.PyDataset):
        order = np.arange(96)

        def __len__(self):
            return 3

        def __getitem__(self, index):
            rows = self.order[32 * index : 32 * index + 32]
            return X[rows], X[rows]

        def on_epoch_end(self):
            self.order = np.roll(self.order, 7)

    class Bottleneck(layers.Layer):
        def call(self, code):
            self.add_loss(0.1 * ops.mean(ops.square(code)))
            return code

    inputs = keras.Input((6,))
    model = keras.Model(inputs, layers.Dense(6)(Bottleneck()(layers.Dense(2)(inputs))))
    model.compile(keras.optimizers.Lion(0.01, gradient_accumulation_steps=2), keras.losses.huber)
    model = wrap(model)
    return model, model.fit(Rotating(), epochs=4, **PLAIN).history


def autoencoder(wrap, folder):
    inputs, codes = keras.Input((6,)), keras.Input((2,))
    encoder = keras.Model(inputs, layers.BatchNormalization()(layers.Dense(2)(inputs)))
    decoder = keras.Model(codes, layers.Dense(6)(codes))
    model = keras.Model(inputs, decoder(encoder(inputs)))
    model.compile(keras.optimizers.Adam(0.05), "mse")
    model = wrap(model)
    seen = []
    look = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: decoder.set_weights([0.9 * w for w in decoder.get_weights()]),
        on_epoch_end=lambda *_: seen.append(encoder.predict(X[:2], verbose=0)),
    )
    model.fit(X, X, epochs=3, callbacks=[look], **PLAIN)
    figures = {"during": seen, "codes": encoder.predict(X, verbose=0), "called": model(X)}
    model.fit(X, X, **PLAIN)
    loss = model.evaluate(X, X, verbose=0)
    inner = keras.Model(model.input, model.layers[1](model.input))
    return model, figures | {"loss": float(f"{loss:.6f}"), "inner": inner(X)}


def adversarial(wrap, folder):
    generator = keras.Sequential([keras.Input((2,)), layers.Dense(6)])
    critic = keras.Sequential([keras.Input((6,)), layers.Dense(1, "sigmoid")])
    critic.compile(keras.optimizers.Adam(0.05), "binary_crossentropy", metrics=["accuracy"])
    critic.trainable = False
    model = keras.Sequential([generator, critic])
    model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy")
    critic, model = wrap(critic), wrap(model)
    losses, labels = [], np.repeat([1.0, 0.0], 16)[:, None]
    for real in np.split(X, 6):
        both = np.concatenate([real, generator.predict(real[:, :2], verbose=0)])
        critic.trainable = True
        loss, accuracy = critic.train_on_batch(both, labels)
        critic.trainable = False
        losses.append([loss, accuracy, model.train_on_batch(real[:, :2], labels[:16])])
    return model, {"losses": losses, "last": critic.test_on_batch(both, labels)}


def folds(wrap, folder):
    model = keras.Sequential([layers.Normalization(), layers.Dense(4, "tanh"), layers.Dense(1)])
    model.compile("sgd", "mse")
    model = wrap(model)
    model.build((None, 6))
    start, scores = model.get_weights(), []
    for held_out in np.split(np.arange(96), 2):
        kept = np.setdiff1d(np.arange(96), held_out)
        model.set_weights(start)
        model.layers[0].adapt(3 * X[kept])
        model.compile(keras.optimizers.Adam(0.05), "mse", metrics=["mae"])
        model.fit(3 * X[kept], AMOUNTS[kept], epochs=2, **PLAIN)
        scores.append(model.evaluate(3 * X[held_out], AMOUNTS[held_out], verbose=0))
    return model, {"mean": np.mean(scores, axis=0), "errors": [score[1:] for score in scores]}


def class_weights(wrap, folder):
    model = keras.Sequential([layers.Dense(4, "tanh"), layers.Dense(1, "sigmoid")])
    model.compile(
        keras.optimizers.SGD(0.1),
        "binary_crossentropy",
        metrics=["accuracy", keras.metrics.TruePositives(name="tp")],
        weighted_metrics=["accuracy"],
    )
    model = wrap(model)
    history = model.fit(X, YES, epochs=3, class_weight={0: 1, 1: 5}, **PLAIN).history
    model.compile("sgd", "mse", weighted_metrics=["mae"])
    scores = model.evaluate(X, YES, sample_weight=CLASSES, verbose=0)
    return model, history | {"scores": scores}


def saving(wrap, folder):
    def make():
        model = keras.Sequential([keras.Input((6,)), layers.Dense(4, "tanh"), layers.Dense(1)])
        model.compile(keras.optimizers.Adafactor(0.1), "mse")
        return model

    model = wrap(make())
    model.fit(X, AMOUNTS, **PLAIN)
    model.save(folder / "model.keras")
    model.save_weights(folder / "model.weights.h5")
    model.fit(X, AMOUNTS, **PLAIN)
    model.load_weights(folder / "model.weights.h5")
    again = wrap(keras.saving.load_model(folder / "model.keras"))
    losses = [one.fit(X, AMOUNTS, **PLAIN).history["loss"] for one in (model, again)]
    return again, {"losses": losses, "count": model.count_params()}


def own_metrics(wrap, folder):
    class Largest(keras.metrics.Metric):
        def __init__(self):
            super().__init__(name="largest")
            self.most = self.add_variable(shape=(), initializer="zeros")

        def update_state(self, values):
            self.most.assign(ops.maximum(self.most, ops.max(values)))

        def result(self):
            return self.most.value

    class Student(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.largest = layers.Dense(1, kernel_regularizer="l2"), Largest()

        def call(self, x):
            return self.dense(x)

        def compute_metrics(self, x, y, y_pred, sample_weight=None):
            self.largest.update_state(x[:, :1] - y_pred)
            logs = super().compute_metrics(x, y, y_pred, sample_weight)
            return logs | {"root": ops.sqrt(logs["loss"])}

    model = Student()
    model.compile(keras.optimizers.SGD(0.05), "mse", metrics=["mae"])
    model = wrap(model)
    stop = keras.callbacks.EarlyStopping("val_mae")
    options = {"validation_data": (X[:40], AMOUNTS[:40]), "callbacks": [stop]}
    history = model.fit(X, AMOUNTS, epochs=2, **options, **PLAIN)
    return model, history.history | {"scores": model.evaluate(X, AMOUNTS, verbose=0)}


def growing(wrap, folder):
    model = keras.Sequential([keras.Input((6,)), layers.Dense(4, "tanh"), layers.Dense(6)])
    model.compile("adam", "mse")
    model = wrap(model)
    model.optimizer.learning_rate = 0.05
    first = model.fit(X, X, **PLAIN).history["loss"]
    model.pop()
    model.layers[0].trainable = False
    model.add(layers.Dense(1, kernel_initializer="ones"))
    model.compile("sgd", "mae")
    second = model.fit(X, AMOUNTS, **PLAIN).history["loss"]
    model.layers[0].activation = keras.activations.relu
    model.compile(optimizer=model.optimizer, loss="mse")
    return model, {"losses": first + second + model.fit(X, AMOUNTS, **PLAIN).history["loss"]}


SCRIPTS = [
    *(convnet, rare_events, several_outputs, padded_sequences, transfer_learning),
    *(built_in_callbacks, own_callbacks, own_loss_and_metric, distillation, data_set),
    *(autoencoder, adversarial, folds, class_weights, saving, own_metrics, growing),
]
