_target_: finetune.model.pooling.StockPooling
