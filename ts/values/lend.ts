import { callback, wrongType } from '../common/checks'
import { nothing } from '../common/deadline'
import { Queue } from '../common/queue'

/** A view may be lent again before it has been sent, so each has a queue of callbacks. */
const marks = new WeakMap<ArrayBufferView, Queue<() => void>>()
let markCount = 0

/**
 * Marks a view in a request, reply or item to be read later, and uncopied if it is a Region's. `onRelease` is called
 * once, when the view may change again, however the call ends. A mark is for one use of the view.
 *
 * @example
 * await client.call('push', { step, gradient: lend(gradient, () => pool.push(gradient)) })
 */
export function lend<View extends ArrayBufferView>(view: View, onRelease?: () => void): View {
  if (!ArrayBuffer.isView(view)) throw wrongType('view', 'a Buffer, TypedArray or DataView', view)
  callback('onRelease', onRelease)
  const queue = marks.get(view) ?? new Queue()
  marks.set(view, queue)
  queue.push(onRelease ?? nothing)
  markCount++
  return view
}

/**
 * Takes a view's oldest mark, if it has one, and returns its `onRelease`.
 * @internal
 */
export function takeMark(view: ArrayBufferView): (() => void) | undefined {
  const onRelease = markCount === 0 ? undefined : marks.get(view)?.shift()
  if (onRelease) markCount--
  return onRelease
}

/**
 * Releases what is lent in a value that will not be sent, which may be no valid value at all.
 * @internal
 */
export function releaseLent(value: unknown): void {
  const pending = [value]
  const seen = new Set<object>()
  while (markCount > 0 && pending.length > 0) {
    const next = pending.pop()
    if (ArrayBuffer.isView(next)) {
      const onRelease = takeMark(next)
      if (onRelease) queueMicrotask(onRelease)
    } else if (typeof next === 'object' && next !== null && !seen.has(next)) {
      seen.add(next)
      for (const child of childrenOf(next)) pending.push(child)
    }
  }
}

/** It runs no getter, as one may be what threw. */
function childrenOf(container: object): Iterable<unknown> {
  if (container instanceof Map || container instanceof Set) return container.values()
  return Object.values(Object.getOwnPropertyDescriptors(container)).map(({ value }) => value)
}
