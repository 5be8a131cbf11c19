import { AsyncResource } from 'node:async_hooks'
import { copyOf } from '../common/buffers'
import { callback, wrongType } from '../common/checks'
import { nothing } from '../common/deadline'
import { bytesOf } from './kinds'

/** A value that cannot be sent is searched for lent views in at most so many of its containers. */
const MOST_SEARCHED = 2 ** 18
/** Past this many unsent loans that no known `Lender` has made, the oldest is released. */
const MOST_UNCLAIMED = 2 ** 16

/** The bytes of a view that may be read later, and what to call when they are no longer needed. */
export interface Loan {
  readonly bytes: Uint8Array
  readonly onRelease: () => void
}

/** A loan that no frame has taken yet. */
interface OpenLoan {
  bytes: Uint8Array
  onRelease: () => void
  /** The sets that list it, if somebody waits to hear of its release. */
  lists: Set<OpenLoan>[]
}

/** By the view that `lend` returned. The lender's own view is never lent, so no later use of it can be read late. */
const byLentView = new WeakMap<ArrayBufferView, OpenLoan>()
/** By the lender's own view, those loans whose lenders wait to hear of their release. */
const byOwnView = new WeakMap<ArrayBufferView, Set<OpenLoan>>()
/** The awaited loans that were made outside `Lender.run`, such as after a method's first `await`. */
const unclaimed = new Set<OpenLoan>()
let runningLender: Lender | undefined
/** Most programs never lend, and they are spared the look-ups. */
let hasEverLent = false

/**
 * Returns a view of the same memory to put in a request, reply or item. That view is read later, and uncopied if it is a
 * Region's. Fill the memory first, and leave it alone until `onRelease`. That is called once, however the call ends, and
 * also if a method throws before it has returned the view. So lend only what you are about to send in a call: `send` and
 * `publish` release no loan. The returned view is lent for one use. `view` itself is not lent: if you send it in a call, it
 * is copied, and `onRelease` is called then.
 *
 * @example
 * await client.call('push', { step, gradient: lend(gradient, () => pool.push(gradient)) })
 */
export function lend<View extends ArrayBufferView>(view: View, onRelease?: () => void): View {
  if (!ArrayBuffer.isView(view)) throw wrongType('view', 'a Buffer, TypedArray or DataView', view)
  callback('onRelease', onRelease)
  const lent = twinOf(view)
  const loan: OpenLoan = { bytes: bytesOf(view), onRelease: nothing, lists: [] }
  hasEverLent = true
  byLentView.set(lent, loan)
  if (!onRelease) return lent
  loan.onRelease = AsyncResource.bind(onRelease)
  const siblings = byOwnView.get(view) ?? new Set()
  byOwnView.set(view, siblings)
  loan.lists = [siblings, runningLender?.loans ?? unclaimed]
  for (const list of loan.lists) list.add(loan)
  if (unclaimed.size > MOST_UNCLAIMED) releaseByCopying(unclaimed.values().next().value as OpenLoan)
  return lent
}

/**
 * A method or the source of a stream. When it ends, what it has lent may be in no value, so no frame would release that.
 * @internal
 */
export class Lender {
  #loans: Set<OpenLoan> | undefined

  get loans(): Set<OpenLoan> {
    this.#loans ??= new Set()
    return this.#loans
  }

  /** Claims the loans that `code` makes before it returns. */
  run<Result>(code: () => Result): Result {
    const outer = runningLender
    runningLender = this
    try {
      return code()
    } finally {
      runningLender = outer
    }
  }

  /** Code that has thrown may have made any of the unclaimed loans too. */
  releaseUnsent(hasThrown: boolean): void {
    this.#loans?.forEach(releaseByCopying)
    if (hasThrown) releaseUnclaimed()
  }
}

function releaseUnclaimed(): void {
  for (const loan of unclaimed) releaseByCopying(loan)
}

function twinOf<View extends ArrayBufferView>(view: View): View {
  const { buffer, byteOffset, byteLength } = view
  const isTypedArray = 'subarray' in view && typeof view.subarray === 'function'
  return (isTypedArray ? (view.subarray as () => unknown)() : new DataView(buffer, byteOffset, byteLength)) as View
}

function unlist(loan: OpenLoan): void {
  for (const list of loan.lists) list.delete(loan)
}

/** Gives the lender its memory back now. The lent view may still be sent, so it stands for a copy from here on. */
function releaseByCopying(loan: OpenLoan): void {
  unlist(loan)
  queueMicrotask(loan.onRelease)
  loan.bytes = loan.bytes.length > 0 ? copyOf(loan.bytes) : loan.bytes
  loan.onRelease = nothing
}

/**
 * For a view that is being sent. Returns its loan, which the caller must release, or undefined if it must be copied.
 * @internal
 */
export function takeLoan(view: ArrayBufferView): Loan | undefined {
  if (!hasEverLent) return undefined
  const loan = byLentView.get(view)
  if (loan) {
    byLentView.delete(view)
    unlist(loan)
    return loan
  }
  const [oldest] = byOwnView.get(view) ?? []
  if (oldest) releaseByCopying(oldest)
  return undefined
}

/**
 * Releases what is lent in a value that will not be sent, which may be no valid value at all.
 * @internal
 */
export function releaseLent(value: unknown): void {
  if (!hasEverLent) return
  const containers = new Set<object>([[value]])
  for (const container of containers) {
    for (const child of childrenOf(container)) {
      const loan = ArrayBuffer.isView(child) ? takeLoan(child) : undefined
      if (loan) queueMicrotask(loan.onRelease)
      else if (isContainer(child) && containers.size < MOST_SEARCHED) containers.add(child)
    }
  }
  if (containers.size < MOST_SEARCHED) return
  runningLender?.releaseUnsent(false)
  releaseUnclaimed()
}

function isContainer(value: unknown): value is object {
  return typeof value === 'object' && value !== null && !ArrayBuffer.isView(value)
}

/** It runs no object's getter, as one may be what threw. */
function childrenOf(container: object): Iterable<unknown> {
  try {
    if (container instanceof Map) return [...container.keys(), ...container.values()]
    if (container instanceof Set) return container.values()
    if (Array.isArray(container)) return Object.values(container)
    return Object.keys(container).map((key) => Object.getOwnPropertyDescriptor(container, key)?.value)
  } catch {
    return []
  }
}
