// Prints a runfold topic up to its present end, as one JSON object a line: key, headers and value.
//
//   mvn -q dependency:copy-dependencies -DoutputDirectory=jars
//   java -cp 'jars/*' ReadTopic.java localhost:9092 runfold.events runfold.schemas
//
// It needs no registry and no .avsc file: every writer schema is on the schemas topic.

import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.IOException;
import java.io.PrintStream;
import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.Map;
import org.apache.avro.Schema;
import org.apache.avro.generic.GenericData;
import org.apache.avro.generic.GenericDatumReader;
import org.apache.avro.generic.GenericRecord;
import org.apache.avro.io.DecoderFactory;
import org.apache.avro.message.BinaryMessageDecoder;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.StringDeserializer;

public class ReadTopic {
    interface Handler {
        void handle(ConsumerRecord<String, byte[]> record) throws IOException;
    }

    static final Map<String, String> texts = new HashMap<>();
    static final Map<String, Schema> schemas = new HashMap<>();

    public static void main(String[] args) throws IOException {
        String servers = args[0], topic = args[1], schemasTopic = args[2];
        var json = new ObjectMapper();
        var out = new PrintStream(System.out, true, UTF_8);
        scan(servers, topic, record -> {
            var line = json.createObjectNode().put("key", record.key());
            var headers = line.putObject("headers");
            record.headers().forEach(h -> headers.put(h.key(), h.value() == null ? null : new String(h.value(), UTF_8)));
            try {
                line.set("value", json.readTree(decode(servers, schemasTopic, record.value()).toString()));
            } catch (IOException | org.apache.avro.AvroRuntimeException error) {
                line.put("error", error.toString());
            }
            out.println(line);
        });
    }

    static GenericRecord decode(String servers, String schemasTopic, byte[] value) throws IOException {
        if (value != null && value.length >= 10 && value[0] == (byte) 0xC3 && value[1] == 1) {
            // Avro's single-object encoding. The decoder checks the fingerprint against the schema.
            var schema = schema(servers, schemasTopic, HexFormat.of().formatHex(value, 2, 10));
            return new BinaryMessageDecoder<GenericRecord>(GenericData.get(), schema).decode(value);
        }
        if (value != null && value.length >= 5 && value[0] == 0) {
            // Confluent's wire format.
            var schema = schema(servers, schemasTopic, "id-" + ByteBuffer.wrap(value).getInt(1));
            var body = DecoderFactory.get().binaryDecoder(value, 5, value.length - 5, null);
            return new GenericDatumReader<GenericRecord>(schema).read(null, body);
        }
        throw new IOException("The value has no Avro header.");
    }

    /** A schema is published before its first use, so the topic is read again when one is missing. */
    static Schema schema(String servers, String schemasTopic, String key) throws IOException {
        if (!texts.containsKey(key)) {
            scan(servers, schemasTopic, record -> {
                if (record.value() != null) texts.put(record.key(), new String(record.value(), UTF_8));
            });
        }
        if (!texts.containsKey(key)) throw new IOException("The schema " + key + " was never published.");
        return schemas.computeIfAbsent(key, known -> new Schema.Parser().parse(texts.get(known)));
    }

    static void scan(String servers, String topic, Handler handler) throws IOException {
        Map<String, Object> config = Map.of(
            "bootstrap.servers", servers,
            "isolation.level", "read_committed", // Snapshots and quarantine copies are written in transactions.
            "allow.auto.create.topics", false);
        try (var consumer = new KafkaConsumer<>(config, new StringDeserializer(), new ByteArrayDeserializer())) {
            var partitions = consumer.partitionsFor(topic).stream()
                .map(each -> new TopicPartition(topic, each.partition()))
                .toList();
            if (partitions.isEmpty()) throw new IllegalArgumentException("There is no topic " + topic + ".");
            consumer.assign(partitions);
            consumer.seekToBeginning(partitions);
            var ends = consumer.endOffsets(partitions);
            while (partitions.stream().anyMatch(each -> consumer.position(each) < ends.get(each))) {
                for (var record : consumer.poll(Duration.ofMillis(200))) handler.handle(record);
            }
        }
    }
}
