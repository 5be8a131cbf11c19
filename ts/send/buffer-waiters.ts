// The `acquireBuffer` calls that wait for a send buffer, oldest first.
import type { PoolBuffer } from '../binding'
import { nothing, timedOut, watchDeadline } from '../common/deadline'
import { type Deferred, deferred } from '../common/promises'
import { Queue, type QueueEntry } from '../common/queue'
import type { Address, Deadline } from '../common/types'
import type { Driver } from '../runtime/driver'
import { KeepAlive } from '../runtime/keep-alive'

type BufferWaiter = Deferred<PoolBuffer> & { stopWatching: () => void }

export class BufferWaiters {
  readonly #driver: Driver
  readonly #id: number
  readonly #address: Address
  readonly #keepAlive: KeepAlive
  readonly #queue = new Queue<BufferWaiter>()

  constructor(driver: Driver, id: number, address: Address) {
    this.#driver = driver
    this.#id = id
    this.#address = address
    this.#keepAlive = new KeepAlive(driver)
  }

  get size(): number {
    return this.#queue.size
  }

  wait(deadline: Deadline): Promise<PoolBuffer> {
    deadline.signal?.throwIfAborted()
    const waiter = { ...deferred<PoolBuffer>(), stopWatching: nothing }
    const entry = this.#queue.push(waiter)
    const expire = (reason: unknown) => this.#leave(entry).reject(reason)
    this.serve()
    if (entry.isQueued && deadline.timeoutMs === 0) expire(timedOut(this.#address, 'acquire a buffer', 0))
    else if (entry.isQueued) waiter.stopWatching = watchDeadline(deadline, this.#address, 'acquire a buffer', expire)
    this.#keepAlive.set(this.size > 0)
    return waiter.promise
  }

  serve(): void {
    for (let entry = this.#queue.first; entry; entry = this.#queue.first) {
      try {
        const buffer = this.#driver.update((core) => core.buffers.acquire(this.#id))
        if (!buffer) return
        const { resolve } = this.#leave(entry)
        if (this.#driver.shouldYield()) this.#driver.soon(() => resolve(buffer))
        else resolve(buffer)
      } catch (error) {
        this.#leave(entry).reject(error)
      }
    }
  }

  fail(error: Error): void {
    for (let entry = this.#queue.first; entry; entry = this.#queue.first) this.#leave(entry).reject(error)
  }

  #leave(entry: QueueEntry<BufferWaiter>): BufferWaiter {
    this.#queue.remove(entry)
    entry.value.stopWatching()
    this.#keepAlive.set(this.size > 0)
    return entry.value
  }
}
