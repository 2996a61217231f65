import keras
from toy_torch import X, Y

X[44] = 1


def stretch(x):
    return (x - x.amin(1, keepdim=True)) / (x.amax(1, keepdim=True) - x.amin(1, keepdim=True))  # guilty


model = keras.Sequential([keras.Input((8,)), keras.layers.Lambda(stretch, (8,)), keras.layers.Dense(3)])
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
